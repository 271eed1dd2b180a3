"""`qkit_report.json`: what qkit knows of a folder that it wrote, and the checksum of each file there."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import xxhash

from ..hf.tensor_files import DamagedError

REPORT = "qkit_report.json"


def contents(folder: Path) -> set[str]:
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*")}


def _file_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()


def _sealed(report: Mapping[str, Any]) -> bytes:
    """With a checksum of the rest as its last entry."""
    rest = {key: value for key, value in report.items() if key != "checksum"}
    return json.dumps(rest | {"checksum": xxhash.xxh3_64_hexdigest(json.dumps(rest).encode())}, indent=1).encode()


def write_report(folder: Path, report: Mapping[str, Any]) -> None:
    names = sorted(contents(folder))
    checksums = {name: _file_checksum(folder / name) for name in names if (folder / name).is_file()}
    (folder / REPORT).write_bytes(_sealed({**report, "files": sorted([*names, REPORT]), "checksums": checksums}))


def amend_report(folder: Path, draft: Path, name: str) -> None:
    """Writes to `draft` the report that `folder` must have once it gets the draft's file of that name."""
    report = read_report(folder)
    report["checksums"][name] = _file_checksum(draft / name)
    (draft / REPORT).write_bytes(_sealed(report))


def read_report(folder: Path) -> dict[str, Any]:
    """Empty if there is none that can be read. Loading never needs it."""
    try:
        return dict(json.loads((folder / REPORT).read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def verify_files(folder: Path) -> list[str]:
    """Returns the names of the files whose every byte is as qkit wrote it. Raises ValueError if one is not."""
    report = read_report(folder)
    if not (folder / REPORT).exists() or ("files" in report and not report.keys() & {"checksum", "checksums"}):
        return []
    if (folder / REPORT).read_bytes() != _sealed(report):
        raise DamagedError(f"{folder / REPORT} is damaged or was edited: it does not match its checksum")
    present = contents(folder)
    for name, checksum in report["checksums"].items():
        if name not in present:
            raise DamagedError(f"{folder / name} is missing")
        if _file_checksum(folder / name) != checksum:
            raise DamagedError(f"{folder / name} is damaged or was edited: it does not match its checksum")
    return [*report["checksums"], REPORT]
