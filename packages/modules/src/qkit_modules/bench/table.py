"""A report as text. The tables are Markdown, padded to be read in a terminal too."""

from collections.abc import Sequence
from typing import Any

from .results import Report, Result, label


def _digits(value: float) -> str:
    return f"{value:.0f}" if abs(value) >= 99.95 else f"{value:#.3g}"


def _time(seconds: float) -> str:
    scale, unit = (1e6, "µs") if seconds < 1e-2 else (1e3, "ms") if seconds < 10 else (1, "s")
    return f"{_digits(seconds * scale)} {unit}"


def _rate(value: float, unit: str) -> str:
    power = sum(value >= 1000**power for power in range(1, 5))
    return f"{_digits(value / 1000**power)} {['', 'k', 'M', 'G', 'T'][power]}{unit}/s".replace("  ", " ")


def heading(report: Report) -> str:
    device, ceilings = report["device"], report["ceilings"]
    lines = [device["name"] + (f", threads: {device['threads']}" if device["type"] == "cpu" else "")]
    lines += [", ".join(f"{name} {version}" for name, version in report["versions"].items() if version)]
    if ceilings:
        copy, matmul = _rate(ceilings["bytes_per_second"], "B"), _rate(ceilings["flops_per_second"], "FLOP")
        lines += [f"Ceilings: a copy moves {copy}, and a {ceilings['dtype']} matmul reaches {matmul}."]
        lines += ["Beside another's time is that time over ours: below 1×, we lose."]
    return "\n".join(lines + ["These are quick sizes: the times mean little."] * report["quick"])


def _outcome(entry: dict[str, Any]) -> str:
    if entry["status"] != "ok":
        return entry["status"].upper()
    if "speedup" in entry:
        return f"{_time(entry['seconds'])} ({entry['speedup']:.2f}×{', we lose' * (round(entry['speedup'], 2) < 1)})"
    return _time(entry["seconds"]) if "seconds" in entry else "ok"


def _cells(result: Result) -> dict[tuple[int, str], str]:
    """By the column's group and heading."""
    cells = {(0, "case"): result["name"]} | {(1, key): str(value) for key, value in result["params"].items()}
    cells[2, "ours"] = _outcome(result)
    columns = ("bytes", "bandwidth", "B"), ("flops", "arithmetic", "FLOP"), ("items", "rate", f" {result.get('unit')}")
    for group, (kind, title, unit) in enumerate(columns, 3):
        if f"{kind}_per_second" in result:
            cells[group, title] = _rate(result[f"{kind}_per_second"], unit)
    if "share" in result:
        cells[6, "of ceiling"] = f"{result['share']:.0%}"
    cells |= {(7, name): _digits(value) for name, value in result.get("figures", {}).items()}
    for who, entry in result["others"].items():
        figures = (f"{name} {_digits(value)}" for name, value in entry.get("figures", {}).items())
        cells[8 + (entry["kind"] == "baseline"), who] = ", ".join([_outcome(entry), *figures])
    return cells


def _problems(results: Sequence[Result]) -> list[str]:
    """Ours case by case, and each of another's once."""
    lines = [f"- {label(result)}: {result['message']}" for result in results if result["status"] != "ok"]
    theirs = (
        f"- {who}: {entry['message']}"
        for result in results
        for who, entry in result["others"].items()
        if entry["status"] != "ok"
    )
    return lines + list(dict.fromkeys(theirs))


def suite_table(name: str, results: Sequence[Result]) -> str:
    rows = [_cells(result) for result in results]
    columns = sorted(dict.fromkeys(column for row in rows for column in row), key=lambda column: column[0])
    grid = [[title for _, title in columns], ["---"] * len(columns)]
    grid += [[row.get(column, "") for column in columns] for row in rows]
    widths = [max(map(len, column)) for column in zip(*grid, strict=True)]
    table = "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in grid)
    return "\n\n".join(filter(None, [f"## {name}", table, "\n".join(_problems(results))]))
