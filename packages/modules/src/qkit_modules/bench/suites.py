"""Finds the suites. It reads their source, so listing and choosing import none of them."""

import ast
import fnmatch
import importlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

PACKAGES = {name: f"qkit_{name}.benchmarks" for name in ("codebooks", "layouts", "routing", "blockwise", "modules")}


@dataclass(frozen=True)
class Suite:
    name: str
    module: str
    summary: str
    devices: tuple[str, ...]
    needs: tuple[str, ...]


def _read(path: Path, package: str) -> Suite | None:
    tree = ast.parse(path.read_bytes(), path)
    if not any(isinstance(node, ast.FunctionDef) and node.name == "cases" for node in tree.body):
        return None
    assigned = {ast.unparse(node.targets[0]): node.value for node in tree.body if isinstance(node, ast.Assign)}
    devices, needs = (
        tuple(ast.literal_eval(assigned[name])) if name in assigned else default
        for name, default in (("DEVICES", ("cpu", "cuda")), ("NEEDS", ()))
    )
    summary = (ast.get_docstring(tree) or "").partition("\n")[0]
    return Suite(f"{package}.{path.stem}", f"{PACKAGES[package]}.{path.stem}", summary, devices, needs)


def find_suites() -> list[Suite]:
    found = []
    for package, module in PACKAGES.items():
        files = {path.name: path for at in importlib.import_module(module).__path__ for path in Path(at).glob("*.py")}
        found += [_read(files[name], package) for name in sorted(files) if not name.startswith("_")]
    return [suite for suite in found if suite]


def select_suites(patterns: Sequence[str], device_type: str | None) -> list[Suite]:
    """Those that run on the device, in the order asked for. A pattern is a glob for a name or either half of one."""
    suites, chosen = find_suites(), []
    for pattern in patterns or ["*"]:
        matches = [suite for suite in suites if fnmatch.filter([suite.name, *suite.name.split(".")], pattern)]
        if not matches:
            raise ValueError(f"suite must match one of {', '.join(suite.name for suite in suites)}, got {pattern!r}")
        usable = [suite for suite in matches if device_type is None or device_type in suite.devices]
        if not usable:
            devices = " or ".join(sorted({device for suite in matches for device in suite.devices}))
            raise ValueError(f"device must be {devices} for the suite {pattern!r}, got {device_type!r}")
        chosen += usable
    return list(dict.fromkeys(chosen))
