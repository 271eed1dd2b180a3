"""The measured tables and pictures of the docs agree with the JSON that they are made from."""

import importlib
import re
import shutil
from pathlib import Path

import pytest

FOLDER = Path(__file__).parent.parent / "docs/figures"


@pytest.fixture
def tables(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    return importlib.import_module("tables")


def test_the_pages_agree_with_the_measurements(tables):
    for page in tables.PAGES:
        text = page.read_text("utf-8")
        emptied, count = re.subn(r"\) -->\n.*?<!-- end -->", ") -->\n<!-- end -->", text, flags=re.DOTALL)
        assert count == text.count("<!-- end -->") > 0
        assert tables.updated(emptied) == text, f"{page.name} is stale: run `nox -s figures`"


def test_another_measurement_gives_another_page(tables, tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "FOLDER", shutil.copytree(FOLDER, tmp_path / "figures"))
    report = tables.FOLDER / "cpu.json"
    report.write_text(report.read_text().replace('"speedup": ', '"speedup": 1'))
    for text in (page.read_text("utf-8") for page in tables.PAGES):
        assert tables.updated(text) != text


def test_a_case_that_is_missing_is_an_error(tables):
    with pytest.raises(ValueError, match=r"cpu\.json must have cases of modules\.cpu"):
        tables.timings("cpu", "modules.cpu", bits=9)


def test_the_plot_shows_the_current_scores(tables):
    plots = importlib.import_module("plots")
    assert plots.digest(*plots.QUALITY) in (FOLDER / "quality.svg").read_text("utf-8")
