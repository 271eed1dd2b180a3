"""Dependencies point one way."""

import ast
import graphlib
from pathlib import Path

import pytest

SOURCES = {path.name: path for path in Path(__file__).parent.parent.glob("packages/*/src/qkit_*")}
LEAVES = sorted(SOURCES.keys() - {"qkit_modules"})
# A part of qkit_modules may import only those before it. Those before "hf" do without transformers.
ORDER = [
    *(
        "_runtime",
        "_compat",
        "_memory",
        "gating",
        "formats",
        "layers",
        "distributed",
        "decoding",
        "hf",
        "checkpoints",
        "generation",
    ),
    *("evaluation", "quantize", "integrations", "serving", "bench", "cli"),
]
FOLDERS = {
    **dict.fromkeys(
        LEAVES, ("_runtime", "reference", "_cpu", "_gpu", "_gpu/cuda", "_gpu/cuda/ring", "_gpu/triton", "optim")
    ),
    "qkit_codebooks": ("_runtime", "reference", "_cpu", "_gpu", "_gpu/cuda", "_gpu/cuda/bytesum", "_gpu/triton"),
    "qkit_modules": (
        *ORDER,
        "_cpu",
        *("gating/_gpu", "gating/_gpu/triton"),
        *("decoding/_gpu", "decoding/_gpu/cuda", "decoding/_gpu/triton", "checkpoints/foreign", "generation/families"),
        *("quantize/calibration", "quantize/passes", "integrations/peft", "integrations/transformers"),
        "integrations/vllm",
    ),
}


def imports(path, root):
    """Each imported name as the parts of its full path, also from within a function."""
    package = path.relative_to(root.parent).parts[:-1]
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) - node.level + 1] if node.level else ()
            yield from ([*base, *filter(None, (node.module or "").split(".")), alias.name] for alias in node.names)


def files_of(place):
    return sorted(place.rglob("*.py")) if place.is_dir() else [place.with_suffix(".py")]


def import_graph(root):
    modules = {
        ".".join(p.relative_to(root.parent).with_suffix("").parts).removesuffix(".__init__"): p for p in files_of(root)
    }
    graph = {name: set() for name in modules}
    for name, path in modules.items():
        for parts in imports(path, root):
            graph[name] |= {next((each for each in map(".".join, (parts, parts[:-1])) if each in modules), name)} - {
                name
            }
        if "Operations(__package__)" in path.read_text("utf-8"):  # it imports the kernels when they are first needed
            package = name.rpartition(".")[0]
            graph[name] |= {
                f"{package}.{each}" for each in ("reference", "_cpu.kernels", "_gpu.kernels")
            } & modules.keys()
    return graph


@pytest.mark.parametrize("name", SOURCES)
def test_there_is_no_cycle(name):
    assert len(list(graphlib.TopologicalSorter(import_graph(SOURCES[name])).static_order())) > 10


def test_a_cycle_through_a_function_is_found(tmp_path):
    (tmp_path / "__init__.py").touch()
    (tmp_path / "a.py").write_text("from . import b")
    (tmp_path / "b.py").write_text("def f():\n    from .a import g")
    with pytest.raises(graphlib.CycleError):
        graphlib.TopologicalSorter(import_graph(tmp_path)).prepare()


@pytest.mark.parametrize("name", SOURCES)
def test_every_folder_is_known(name):
    found = {path.parent.relative_to(SOURCES[name]).as_posix() for path in files_of(SOURCES[name])}
    assert found - {"."} <= set(FOLDERS[name])


@pytest.mark.parametrize("name", LEAVES)
@pytest.mark.parametrize("folder", ["src", "benchmarks"])
def test_tensor_packages_import_no_sibling(name, folder):
    root = SOURCES[name] if folder == "src" else SOURCES[name].parents[1] / folder
    used = {parts[0] for path in files_of(root) for parts in imports(path, root)}
    assert used & {*SOURCES, "transformers"} == {name}


@pytest.mark.parametrize("part", ORDER)
def test_modules_import_only_downwards(part):
    root, place = SOURCES["qkit_modules"], ORDER.index(part)
    used = [parts for path in files_of(root / part) for parts in imports(path, root)]
    assert used
    assert {parts[1] for parts in used if parts[0] == root.name} <= set(ORDER[: place + 1])
    if place < ORDER.index("hf"):
        assert "transformers" not in {parts[0] for parts in used}
    else:  # above the layers, only another tool's container knows a format
        paths = [path for path in files_of(root / part) if path.parent.name != "foreign"]
        inner = {parts[2] for path in paths for parts in imports(path, root) if parts[:2] == [root.name, "formats"]}
        assert not inner & {path.stem for path in files_of(root / "formats")}


def test_modules_import_only_public_names_of_the_others():
    source = SOURCES["qkit_modules"]
    roots = source, source.parents[1] / "benchmarks"
    used = [parts for root in roots for path in files_of(root) for parts in imports(path, root) if parts[0] in LEAVES]
    assert used
    assert not [
        parts for parts in used if any(each.startswith("_") for each in parts) or parts[1:-1] not in ([], ["optim"])
    ]
