"""Where a command may write, and the hidden folder beside it in which it works until it is done."""

import contextlib
import errno
import os
import shutil
import tempfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from .report import REPORT, amend_report, contents, read_report, write_report

_LOCK = "lock"
_NO_ROOM = errno.ENOSPC, errno.EDQUOT, errno.EFBIG


def _hidden(output: Path) -> Path:
    return output.with_name(f".{output.name[:32]}.{zlib.crc32(bytes(output)[-len(output.name) :]):08x}.partial")


def check_destination(folder: Path, overwrite: bool) -> None:
    """Raise unless a checkpoint can be put at `folder` without loss."""
    if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        if not isinstance(written := read_report(folder).get("files"), list):
            raise ValueError(f"output {folder} exists and is not a qkit checkpoint, so it is never replaced")
        if foreign := sorted(name for name in contents(folder) if name not in written):
            raise ValueError(f"output {folder} holds {foreign[0]}, which qkit did not write, so it is never replaced")
        if not overwrite:
            raise ValueError(f"output {folder} exists: choose another, or replace it with --overwrite")
    if folder == Path.cwd() or folder.is_mount():
        raise ValueError(f"output {folder} is the current folder or a mount point: name a folder inside it")
    try:
        os.rmdir(tempfile.mkdtemp(dir=next(parent for parent in folder.parents if parent.exists())))
    except OSError as error:
        raise ValueError(f"output {folder} cannot be written: {error.strerror}") from error


def _way_to(path: Path) -> Iterator[Path]:
    """The folders that hold the file, and each link that leads to it."""
    for _ in range(40):  # the most links that Linux follows
        path = Path(os.path.realpath(path.parent), path.name)
        yield from (path, *path.parents)
        if not path.is_symlink():
            return
        path = path.parent / path.readlink()


def check_apart(output: Path, inputs: Iterable[Path | None]) -> None:
    """Raise if replacing `output` would take away one of the files or folders that the command reads.

    Folders are compared as the file system knows them, so links, other mounts and another case make no difference.
    """
    doomed = [each for each in (output, _hidden(output)) if each.exists()]
    for given in filter(None, inputs) if doomed else ():
        files = [path for path in given.iterdir() if not path.is_dir()] if given.is_dir() else []
        for path in Path(os.path.realpath(given)), given, *files:
            if any(place.exists() and place.samefile(each) for place in _way_to(path) for each in doomed):
                raise ValueError(
                    f"output {output} must be apart from all that the command reads, but would replace {path}"
                )


@contextlib.contextmanager
def working_beside(output: Path) -> Iterator[Path]:
    """The hidden folder, locked, and rid of the drafts of a command that was killed. It stays if it has files."""
    (folder := _hidden(output)).mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / _LOCK).acquire(timeout=0)
    except Timeout as error:
        raise ValueError(f"output {output} is being written by another qkit") from error
    with lock:
        for path in folder.iterdir():
            if path.is_dir():
                shutil.rmtree(path)
        try:
            yield folder
        finally:
            if {path.name for path in folder.iterdir()} <= {_LOCK}:
                shutil.rmtree(folder)


def amend(output: Path, name: str, data: bytes) -> None:
    """Replaces one file of a finished output, and its checksum."""
    with working_beside(output) as hidden:
        (draft := hidden / "new").mkdir()
        try:
            (draft / name).write_bytes(data)
            amend_report(output, draft, name)
            for each in name, REPORT:
                (draft / each).replace(output / each)
        finally:
            shutil.rmtree(draft)


def save(output: Path, hidden: Path, write: Callable[[Path], None], report: Mapping[str, Any], overwrite: bool) -> None:
    """Lets `write` fill a draft in the hidden folder, and then renames that. So it appears whole or not at all."""
    draft, old = hidden / "new", hidden / "old"
    try:
        draft.mkdir()
        write(draft)
        write_report(draft, report)
        for path in draft.rglob("*"):
            if path.is_file():
                with path.open("rb+") as file:
                    os.fsync(file.fileno())
    except BaseException as error:
        shutil.rmtree(draft, ignore_errors=True)
        if isinstance(error, OSError) and error.errno in _NO_ROOM:
            raise OSError(error.errno, f"cannot write {output}: {error.strerror}") from error
        raise
    try:
        check_destination(output, overwrite)  # again: the work may have taken hours
        if output.exists():
            output.rename(old)
        draft.rename(output)
    except (OSError, ValueError) as error:
        raise ValueError(f"{error}; the finished checkpoint is in {draft}") from error
    shutil.rmtree(old, ignore_errors=True)
