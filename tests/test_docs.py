"""The Python examples in the docs run, and their links lead somewhere."""

import re
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("packages/*/README.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


def label(page):
    return str(page.relative_to(ROOT))


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=label)
def test_examples_run(page, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "packages/modules/tests/data/checkpoint-v1", tmp_path / "smol-4bit")
    monkeypatch.chdir(tmp_path)
    exec("\n".join(examples(page)), {})


@pytest.mark.parametrize("page", PAGES, ids=label)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text("utf-8"))
    assert not [link for link in links if not (page.parent / link).exists()]


def test_ci_runs_the_readmes_test_command():
    command = (ROOT / ".ci/run").read_text().splitlines()[-1]
    assert f"\n{command}\n" in (ROOT / "README.md").read_text("utf-8")
