"""What was released keeps working: its names, their arguments, the command's options and the ops' schemas.

`python tests/test_public_surface.py` prints today's surface. Save that under `tests/data` at each release.
"""

import importlib
import inspect
import json
import re
from pathlib import Path

import pytest
import torch
import typer

ROOT = Path(__file__).parent.parent
PUBLIC_MODULES = [
    *(f"qkit_{name}" for name in ("blockwise", "codebooks", "layouts", "modules", "routing")),
    *(f"qkit_{name}.reference" for name in ("blockwise", "codebooks", "layouts")),
    *(f"qkit_blockwise.{name}" for name in ("functional", "optim")),
    *(f"qkit_modules.{name}" for name in ("bench", "cli", "decoding", "distributed", "formats", "layers")),
]


def arguments(function):
    """Each as `name`, `name=default`, `*name` or `**name`. A lone `*` comes before those that need a keyword."""
    found = []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind is parameter.KEYWORD_ONLY and not any(each.startswith("*") for each in found):
            found.append("*")
        found.append(re.sub(r" at 0x\w+", "", str(parameter.replace(annotation=parameter.empty))))
    return found


def entries(name, value):
    is_ours = str(getattr(value, "__module__", "")).startswith("qkit_")
    has_arguments = inspect.isroutine(value) or (inspect.isclass(value) and not issubclass(value, Exception))
    yield name, arguments(value) if is_ours and has_arguments else []
    if inspect.isclass(value) and is_ours:
        members = {key for base in value.__mro__ if base.__module__.startswith("qkit_") for key in vars(base)}
        for key in sorted(key for key in members if not key.startswith("_")):
            member = getattr(value, key)
            yield f"{name}.{key}", arguments(member) if inspect.isroutine(member) else []


def surface():
    found = {}
    for module in map(importlib.import_module, PUBLIC_MODULES):
        for name in module.__all__:
            found |= entries(f"{module.__name__}.{name}", getattr(module, name))
    for verb, command in typer.main.get_command(
        importlib.import_module("qkit_modules.cli.commands").app
    ).commands.items():
        found |= {f"qkit {verb} {flag}": [repr(option.default)] for option in command.params for flag in option.opts}
    for schema in torch._C._jit_get_all_schemas():
        if schema.name.startswith("qkit_"):
            found[f"torch.ops.{schema.name}"] = [str(schema)]
    for path in ROOT.glob("packages/*/src/**/*.py"):
        found |= {name: [] for name in re.findall(r"\bQKIT_[A-Z_]+", path.read_text("utf-8"))}
    return dict(sorted(found.items()))


def still_accepts(now, released):
    """New arguments must be optional, and must not move a released one."""
    added = [each for each in now if each not in released]
    by_position = released[: released.index("*")] if "*" in released else released
    return (
        set(released) <= set(now)
        and now[: len(by_position)] == by_position
        and all("=" in each or each.startswith("*") for each in added)
    )


@pytest.mark.parametrize("snapshot", sorted(ROOT.glob("tests/data/surface-*.json")), ids=lambda path: path.stem)
def test_every_released_name_keeps_its_arguments(snapshot):
    now = surface()
    released = json.loads(snapshot.read_text("utf-8"))
    assert len(released) > 400
    assert not released.keys() - now.keys()
    assert not {name: (now[name], old) for name, old in released.items() if not still_accepts(now[name], old)}


def test_the_comparison_notices_a_break():
    released = ["x", "k=1", "*", "seed=0"]
    assert still_accepts(["x", "k=1", "axis=0", "*", "fast=True", "seed=0"], released)
    for broken in (["x", "k=2", "*", "seed=0"], ["x", "axis=0", *released[1:]], [*released, "needed"], released[:2]):
        assert not still_accepts(broken, released)


if __name__ == "__main__":
    print("{\n" + ",\n".join(f"{json.dumps(name)}: {json.dumps(value)}" for name, value in surface().items()) + "\n}")
