"""The report, which is plain JSON: its arithmetic, and its file."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

FORMAT_VERSION = 1

Report = dict[str, Any]
Result = dict[str, Any]

_KEYS = {"format_version", "device", "versions", "quick", "ceilings", "absent", "results"}
_RESULT_KEYS = {"suite", "name", "params", "status", "others"}


def rates(seconds: float, work: Mapping[str, Any], ceilings: Mapping[str, Any]) -> dict[str, float]:
    """What a call achieves. Its `share` is of the ceiling that it comes closer to, which is the one that bounds it."""
    found = {f"{kind}_per_second": work[kind] / seconds for kind in ("bytes", "flops", "items") if work.get(kind)}
    shares = [rate / ceilings[key] for key, rate in found.items() if key in ceilings]
    return {"seconds": seconds} | found | ({"share": max(shares)} if shares else {})


def label(result: Result) -> str:
    return ", ".join([result["name"], *(f"{key}={value}" for key, value in result["params"].items())])


def failures(report: Report) -> list[Result]:
    return [result for result in report["results"] if result["status"] != "ok"]


def by_suite(report: Report) -> dict[str, list[Result]]:
    suites: dict[str, list[Result]] = {}
    for result in report["results"]:
        suites.setdefault(result["suite"], []).append(result)
    return suites


def write_report(report: Report, path: Path) -> None:
    """A kill leaves the last whole report."""
    partial = path.with_name(f"{path.name}.partial")
    partial.write_text(json.dumps(report) + "\n", "utf-8")
    partial.replace(path)


def read_report(path: Path) -> Report:
    try:
        report = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise ValueError(f"load must be a JSON file that qkit bench wrote, got {str(path)!r} ({error})") from error
    version = report.get("format_version") if isinstance(report, dict) else None
    if version != FORMAT_VERSION:
        raise ValueError(f"load must have format_version {FORMAT_VERSION}, got {version!r} in {str(path)!r}")
    results = report.get("results", [])
    if not isinstance(results, list) or not all(isinstance(result, dict) for result in results):
        raise ValueError(f"load must have a list of objects as its results, got another value in {str(path)!r}")
    if missing := (_KEYS - report.keys()).union(*(_RESULT_KEYS - result.keys() for result in results)):
        raise ValueError(f"load must be a whole report, got {str(path)!r}, which lacks {', '.join(sorted(missing))}")
    return report
