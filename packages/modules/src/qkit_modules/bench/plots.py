"""A report as one small SVG for each suite, with a panel for each name of case."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from .results import Report, Result, by_suite

# Text stays text, which keeps the files small, and ids depend on nothing but the figure.
_STYLE: Any = {"svg.fonttype": "none", "svg.hashsalt": "qkit", "font.size": 8, "axes.titlesize": 9}
_STROKES = "o-", "s--", "^:", "d-."

Series = dict[tuple[str, str], dict[Any, float]]


def _points(result: Result, measure: str) -> dict[str, float]:
    """By rival, or under "" for a figure of our own."""
    if measure == "speedup":
        return {who: entry["speedup"] for who, entry in result["others"].items() if "speedup" in entry}
    return {"": result[measure] * (100 if measure == "share" else 1)} if measure in result else {}


def series_of(results: Sequence[Result]) -> tuple[str, Series]:
    """The most telling measure that these have, and its points by (our variant, rival) and the last parameter."""
    measures = "speedup", "share", "items_per_second", "seconds"
    measure = next(each for each in measures if any(_points(result, each) for result in results))
    series: Series = {}
    for result in results:
        *others, (_, x) = result["params"].items() or [("", "")]
        variant = ", ".join(value if isinstance(value, str) else f"{key}={value}" for key, value in others)
        for rival, y in _points(result, measure).items():
            series.setdefault((variant, rival), {})[x] = y
    return measure, series


def _tick(value: float, _: object) -> str:
    power = sum(value >= 1000**power for power in range(1, 4))
    return f"{value / 1000**power:g}{['', 'k', 'M', 'G'][power]}"


def _panel(axes: Any, results: Sequence[Result]) -> None:
    measure, series = series_of(results)
    xs = list(dict.fromkeys(x for points in series.values() for x in points))
    ordered = not any(isinstance(x, str) for x in xs)
    xs = sorted(xs) if ordered else xs
    variants, rivals = (list(dict.fromkeys(part)) for part in zip(*series, strict=True))
    for (variant, rival), points in series.items():
        stroke, shown = _STROKES[rivals.index(rival) % len(_STROKES)], [x for x in xs if x in points]
        axes.plot(
            [xs.index(x) for x in shown],
            [points[x] for x in shown],
            stroke if ordered else stroke[0],
            color=f"C{variants.index(variant) if len(variants) > 1 else rivals.index(rival)}",
            label=" ".join(filter(None, [variant * (len(variants) > 1), rival and f"over {rival}"])),
            markersize=4,
            linewidth=1.2,
        )
    slanted = {"rotation": 25, "ha": "right"} if sum(len(str(x)) for x in xs) > 40 else {}
    axes.set_xticks(range(len(xs)), map(str, xs), **slanted)
    titles = {"speedup": "speed-up", "share": "% of the ceiling", "items_per_second": f"{results[0].get('unit')}/s"}
    title = ", ".join(filter(None, [results[0]["name"], variants[0] * (len(variants) == 1)]))
    axes.set(title=title, xlabel=["", *results[0]["params"]][-1], ylabel=titles.get(measure, measure))
    axes.set_xlim(-0.4, len(xs) - 0.6)
    ys = [y for points in series.values() for y in points.values()]
    if measure == "speedup":  # on a log scale, a loss looks as large as the same gain
        axes.set(yscale="log", ylim=(min(*ys, 1) / 1.5, max(*ys, 1.5) * 1.5))
        axes.yaxis.set(major_locator=LogLocator(2), minor_formatter=NullFormatter())
        axes.minorticks_off()
        axes.axhline(1, color="black", linewidth=0.8)
    else:
        axes.set_ylim(0, 1.1 * max(*ys, 100 * (measure == "share")))
    axes.yaxis.set_major_formatter(FuncFormatter(_tick))
    axes.grid(axis="y", linewidth=0.3)
    if len(variants) > 1 or any(rivals):
        axes.legend(fontsize=7, framealpha=0.6, ncols=1 + (len(series) > 5))


def plot_report(report: Report, folder: Path, source: Path | None = None) -> list[Path]:
    """Returns the files written, none of which is the `source`. The same report always gives the same bytes."""
    folder.mkdir(parents=True, exist_ok=True)
    written = []
    for suite, results in by_suite(report).items():
        panels: dict[str, list[Result]] = {}
        for result in results:
            if "seconds" in result:
                panels.setdefault(result["name"], []).append(result)
        if not panels:
            continue
        columns = min(len(panels), 2)
        rows = math.ceil(len(panels) / columns)
        with matplotlib.rc_context(_STYLE):
            figure = Figure((8 if columns > 1 else 5.5, 0.3 + 2.7 * rows), layout="constrained")
            figure.suptitle(f"{suite} on {report['device']['name']}")
            for position, panel in enumerate(panels.values(), 1):
                _panel(figure.add_subplot(rows, columns, position), panel)
            written.append(folder / f"{Path(suite).name}-{Path(report['device']['type']).name}.svg")
            if source and written[-1].exists() and written[-1].samefile(source):
                raise ValueError(
                    f"plot {folder} must be apart from all that the command reads, but would replace {source}"
                )
            figure.savefig(written[-1], metadata={"Date": None, "Creator": None})
    return written
