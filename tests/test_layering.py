"""Dependencies point one way."""

import ast
from pathlib import Path

import pytest

SOURCES = {path.name: path for path in Path(__file__).parent.parent.glob("packages/*/src/qkit_*")}
# A part of qkit_modules may import only those before it.
ORDER = ["formats", "layers", "distributed", "decoding", "models", "bench", "cli"]


def imports(path, root):
    package = path.relative_to(root.parent).parts[:-1]
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) - node.level + 1] if node.level else ()
            yield from ([*base, *filter(None, (node.module or "").split(".")), alias.name] for alias in node.names)


@pytest.mark.parametrize("name", sorted(SOURCES.keys() - {"qkit_modules"}))
def test_tensor_packages_import_no_sibling(name):
    used = {parts[0] for path in SOURCES[name].rglob("*.py") for parts in imports(path, SOURCES[name])}
    assert used & {*SOURCES, "transformers"} == {name}


@pytest.mark.parametrize("part", ORDER)
def test_modules_import_only_downwards_and_only_public_names(part):
    root = SOURCES["qkit_modules"]
    used = [parts for path in (root / part).rglob("*.py") for parts in imports(path, root)]
    assert used
    assert {parts[1] for parts in used if parts[0] == root.name} <= set(ORDER[: ORDER.index(part) + 1])
    siblings = [parts for parts in used if parts[0] in SOURCES.keys() - {root.name}]
    assert all(len(parts) <= 2 and not parts[-1].startswith("_") for parts in siblings)
    if part in ("formats", "layers", "distributed", "decoding"):
        assert "transformers" not in {parts[0] for parts in used}
    else:  # above the layers, nothing knows a format
        assert not [parts for parts in used if parts[0] in SOURCES and "trellis" in ".".join(parts).lower()]


@pytest.mark.parametrize("name", sorted(SOURCES.keys() - {"qkit_modules"}))
def test_their_benchmarks_import_no_sibling_either(name):
    root = SOURCES[name].parents[1] / "benchmarks"
    used = {parts[0] for path in root.glob("*.py") for parts in imports(path, root)}
    assert used & {*SOURCES, "transformers"} == {name}
