"""The examples in the docs run, and their links lead somewhere."""

import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest
import typer
from qkit_modules.cli.commands import app

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("packages/*/README.md"))]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)
COMMAND = re.compile(r"(?:^|uv run |-m )qkit(?:_modules)? (.*)", re.MULTILINE)

# What the pages call their inputs. A tiny model stands in for each, since a folder hides a name on the Hub.
DENSE = "MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-3.1-1b-a400m-instruct"
PACKED = "DIR", "OTHER", "smol-4bit"
TEXTS = "my-text.txt", "calibration.txt", "test.txt"


def examples(page):
    """In order: the source of each Python block, and the arguments of each `qkit` command."""
    for language, text in BLOCK.findall(page.read_text("utf-8")):
        if language == "python":
            yield text
        elif language == "sh":
            yield from (shlex.split(line, comments=True) for line in COMMAND.findall(text.replace("\\\n", " ")))


def label(page):
    return str(page.relative_to(ROOT))


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder, tiny = tmp_path_factory.mktemp("inputs"), runpy.run_path(f"{ROOT}/packages/modules/tests/tiny.py")
    for name in DENSE:
        tiny["save_tiny"]("llama", folder / name, num_hidden_layers=1)
    for name in PACKED:
        shutil.copytree(ROOT / "packages/modules/tests/data/checkpoint-v1", folder / name)
    for name in TEXTS:
        (folder / name).write_text(tiny["TEXT"], "utf-8")
    return folder


def run_qkit(verb, *arguments):
    command = typer.main.get_command(app).commands[verb]
    with command.make_context(verb, list(arguments)) as context:
        if str(output := context.params.get("output")) in PACKED:  # this page makes its own
            shutil.rmtree(output)
        if verb not in ("bench", "serve", "chat"):  # which take minutes or never end, so they are only parsed
            command.invoke(context)


@pytest.mark.parametrize("page", [page for page in PAGES if any(examples(page))], ids=label)
def test_examples_run(page, inputs, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(inputs, tmp_path / "work"))
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    names = {"__name__": "__main__"}
    for number, example in enumerate(examples(page)):
        if isinstance(example, list):
            run_qkit(*example)
        else:
            (script := tmp_path / f"example_{number}.py").write_text(example, "utf-8")  # Triton reads kernels' files
            exec(compile(example, script, "exec"), names)


def prose(page):
    return BLOCK.sub("", page.read_text("utf-8"))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=label)
def test_links_lead_somewhere(page):
    broken = []
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append((path, anchor))
    assert not broken


def test_the_readme_links_to_every_page():
    assert not [page.name for page in ROOT.glob("docs/*.md") if f"](docs/{page.name})" not in prose(PAGES[0])]


def test_ci_runs_the_readmes_test_command():
    command = (ROOT / ".ci/run").read_text().splitlines()[-1]
    assert f"\n{command}\n" in (ROOT / "README.md").read_text("utf-8")
