"""Writes a checkpoint's folder whole, or not at all."""

import copy
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from transformers.dynamic_module_utils import custom_object_save

from .. import _compat

REPORT = "qkit_report.json"


def _contents(folder: Path) -> set[str]:
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*")}


def _own_files(folder: Path) -> set[str] | None:
    """What qkit wrote into `folder`, or None if it wrote nothing there."""
    try:
        return set(json.loads((folder / REPORT).read_bytes())["files"])
    except (OSError, ValueError, KeyError, TypeError):
        return None


def check_destination(folder: Path, overwrite: bool) -> None:
    """Raise unless a checkpoint can be put at `folder` without loss."""
    if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        if (written := _own_files(folder)) is None:
            raise ValueError(f"output {folder} exists and is not a qkit checkpoint, so it is never replaced")
        if foreign := sorted(_contents(folder) - written):
            raise ValueError(f"output {folder} holds {foreign[0]}, which qkit did not write, so it is never replaced")
        if not overwrite:
            raise ValueError(f"output {folder} exists: choose another, or replace it with --overwrite")
    if folder == Path.cwd() or folder.is_mount():
        raise ValueError(f"output {folder} is the current folder or a mount point: name a folder inside it")
    try:
        os.rmdir(tempfile.mkdtemp(dir=next(parent for parent in folder.parents if parent.exists())))
    except OSError as error:
        raise ValueError(f"output {folder} cannot be written: {error.strerror}") from error


def write_settings(folder: Path, model: Any, tokenizer: Any, quantization: Mapping[str, Any] | None) -> None:
    """All but the weights."""
    config = copy.deepcopy(model.config)
    for name in ("quantization_config", "quip_params"):
        vars(config).pop(name, None)
    if quantization is not None:
        config.quantization_config = quantization
    if _compat.brings_its_code(model):
        custom_object_save(model, folder, config=config)
    config.save_pretrained(folder)
    # Not `save_pretrained`, which refuses harmless settings that many published models have.
    model.generation_config.to_json_file(folder / "generation_config.json")
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)


def _finish(folder: Path, report: Mapping[str, Any]) -> None:
    files = sorted({*_contents(folder), REPORT})
    (folder / REPORT).write_text(json.dumps({**report, "files": files}, indent=1), "utf-8")
    for path in folder.iterdir():
        if path.is_file():
            with path.open("rb+") as file:
                os.fsync(file.fileno())


def save(
    folder: Path, write: Callable[[Path], None], report: Mapping[str, Any], overwrite: bool, beside: Path | None = None
) -> None:
    """Lets `write` fill a hidden folder, by default beside `folder`, then renames that."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    staging = Path(tempfile.mkdtemp(prefix=f".{folder.name[:32]}.", dir=beside or folder.parent))
    new = staging / "new"
    try:
        new.mkdir()
        write(new)
        _finish(new, report)
    except BaseException:
        shutil.rmtree(staging)
        raise
    try:
        check_destination(folder, overwrite)  # again: the work may have taken hours
        if folder.exists():
            folder.rename(staging / "old")
        new.rename(folder)
    except (OSError, ValueError) as error:
        raise ValueError(f"{error}; the finished checkpoint is in {new}") from error
    shutil.rmtree(staging)
