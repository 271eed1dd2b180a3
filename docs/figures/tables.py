"""The measured tables of the docs. A page asks for one with a call in a comment, and the table follows that comment:

    <!-- timings("cpu", "modules.cpu", name="Llama*", bits=[2, 4]) -->
    ...
    <!-- end -->

The first argument names a JSON file in this folder.
"""

import ast
import json
import re
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from qkit_modules.bench.results import Result, read_report
from qkit_modules.bench.table import heading, suite_table

FOLDER = Path(__file__).parent
PAGES = FOLDER.parents[1] / "README.md", FOLDER.parent / "performance.md"
_SAID_IN_THE_TEXT = re.compile(" --(calibration|embedding-bits) .*")
_REQUEST = re.compile(r"^<!-- (\w+\(.*?\)) -->\n.*?^<!-- end -->", re.DOTALL | re.MULTILINE)


def read(file: str) -> Any:
    return json.loads((FOLDER / f"{file}.json").read_bytes())


def _table(rows: Iterable[Sequence[str]]) -> str:
    titles, *cells = rows
    return "\n".join(f"| {' | '.join(row)} |" for row in (titles, ["---"] * len(titles), *cells))


def _chosen(file: str, suite: str, **wanted: Any) -> list[Result]:
    """Each of `wanted` is a glob for the name or a parameter, or a list of globs."""

    def matches(result: Result) -> bool:
        own = result["params"] | {"name": result["name"]}
        lists = {key: each if isinstance(each, list) else [each] for key, each in wanted.items()}
        return all(any(fnmatchcase(str(own[key]), str(glob)) for glob in globs) for key, globs in lists.items())

    results = [r for r in read_report(FOLDER / f"{file}.json")["results"] if r["suite"] == suite and matches(r)]
    if not results or any(result["status"] != "ok" for result in results):
        raise ValueError(f"{file}.json must have cases of {suite} that match {wanted}, and none that failed")
    return results


def machine(file: str) -> str:
    """The device, the versions and the ceilings."""
    report = read_report(FOLDER / f"{file}.json")
    report["versions"] = {name: version for name, version in report["versions"].items() if "qkit" not in name}
    device, versions, ceilings = heading(report).splitlines()[:3]
    return f"{device}, with {versions}. {ceilings}"


def timings(file: str, suite: str, *, rate: bool = False, figures: Sequence[str] = (), **wanted: Any) -> str:
    """What `qkit bench` prints, with only those `figures`, and without the columns that say the same in every row."""

    def trimmed(entry: dict[str, Any]) -> dict[str, Any]:
        dropped = {"bytes_per_second", "flops_per_second", *["items_per_second"] * (not rate)}
        kept = {name: value for name, value in entry.get("figures", {}).items() if name in figures}
        others = {label: trimmed(other) for label, other in entry.get("others", {}).items()}
        return {key: entry[key] for key in entry.keys() - dropped} | {"figures": kept, "others": others}

    results = [trimmed(result) for result in _chosen(file, suite, **wanted)]
    titles, _, *rows = (
        re.split(r" *\| *", line)[1:-1] for line in suite_table("", results).split("\n\n")[1].split("\n")
    )
    ours = titles.index("ours")
    titles[ours] = "qkit"
    shown = [i for i in range(len(titles)) if i >= ours or len(rows) == 1 or len({row[i] for row in rows}) > 1]
    return _table([row[i] for i in shown] for row in (titles, *rows))


def headline(*rows: tuple[str, str, str, dict[str, Any], str, str]) -> str:
    """Each row is a description, a file, a suite, what picks one case, one of its rivals, and a name for that rival."""
    lines = [("Work", "qkit", "Compared with", "Its time", "Speed-up")]
    for work, file, suite, wanted, rival, called in rows:
        (result,) = _chosen(file, suite, **wanted)
        other = result["others"][rival]
        scale, unit = (1e6, "µs") if result["seconds"] < 1e-3 else (1e3, "ms")
        times = [float(format(scale * entry["seconds"], ".3g")) for entry in (result, other)]
        ours, theirs = (f"{time:g} {unit}" for time in times)
        lines.append((work, ours, called, theirs, f"{other['speedup']:.2f}×" + ", a loss" * (other["speedup"] < 1)))
    return _table(lines)


def quality(file: str, *names: str) -> str:
    """Each name is a glob for the options of a job, or for a type of llama.cpp's. They are sorted by size."""
    results = read(file)["results"]
    chosen = [name for name in results if any(fnmatchcase(name, glob) for glob in names)]
    lines = [("Model", "MB", "KL on chat", "KL on WikiText", "Top-1 on chat", "Perplexity on WikiText")]
    for name in sorted(chosen, key=lambda name: (-round(results[name]["bytes"], -6), not name.startswith("-"))):
        text, chat = results[name], results[name]["chat"]
        label = f"qkit `{_SAID_IN_THE_TEXT.sub('', name)}`" if name.startswith("-") else f"llama.cpp {name}"
        scores = f"{chat['kl']:#.3g}", f"{text['kl']:#.3g}", f"{chat['top1']:.1%}", f"{text['perplexity']:.2f}"
        lines.append((label, f"{text['bytes'] / 1e6:.1f}", *scores))
    original = "The original", "", "0", "0", "100%", f"{results[chosen[0]]['reference_perplexity']:.2f}"
    return _table([*lines, original])


def cache_cost(*widths: int) -> str:
    lines = [("Bits of the cache", "KL", "Its 99th percentile", "Top-1")]
    for bits in widths:
        scores = read(f"cache-{bits}")
        lines.append((str(bits), f"{scores['kl']:.5f}", f"{scores['kl_p99']:.4f}", f"{scores['top1']:.1%}"))
    return _table(lines)


def updated(page: str) -> str:
    """The page's text, with every table made anew."""
    makers = {maker.__name__: maker for maker in (machine, timings, headline, quality, cache_cost)}

    def answer(request: re.Match[str]) -> str:
        call: Any = ast.parse(request[1], mode="eval").body
        options = {keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords}
        table = makers[call.func.id](*map(ast.literal_eval, call.args), **options)
        return f"<!-- {request[1]} -->\n\n{table}\n\n<!-- end -->"

    return _REQUEST.sub(answer, page)
