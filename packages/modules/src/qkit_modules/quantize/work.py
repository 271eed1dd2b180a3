"""The folder in which an unfinished job keeps its finished blocks, so that the same command can take it up again."""

import contextlib
import json
import shutil
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Protocol

from filelock import FileLock, Timeout
from torch import Tensor

from ..hf.folder import read_file
from ..hf.tensor_files import write_files
from .ranks import Ranks

_SETTINGS, _LOCK = "settings", "lock"


class Store(Protocol):
    """Each entry is some tensors and a JSON record."""

    def __contains__(self, name: str) -> bool: ...

    def put(self, name: str, tensors: Mapping[str, Tensor], record: Any = None) -> None: ...

    def get(self, name: str) -> tuple[dict[str, Tensor], Any]: ...


class InMemory:
    def __init__(self) -> None:
        self.entries: dict[str, tuple[dict[str, Tensor], Any]] = {}

    def __contains__(self, name: str) -> bool:
        return name in self.entries

    def put(self, name: str, tensors: Mapping[str, Tensor], record: Any = None) -> None:
        self.entries[name] = dict(tensors), record

    def get(self, name: str) -> tuple[dict[str, Tensor], Any]:
        return self.entries[name]


class OnFirstRank:
    """Rank 0's store, which every rank reads at the same time. So the ranks need not share a disk."""

    def __init__(self, store: Store, ranks: Ranks) -> None:
        self.store, self.ranks = store, ranks

    def __contains__(self, name: str) -> bool:
        return bool(self.ranks.first(lambda: name in self.store))

    def put(self, name: str, tensors: Mapping[str, Tensor], record: Any = None) -> None:
        if self.ranks.rank == 0:
            self.store.put(name, tensors, record)

    def get(self, name: str) -> tuple[dict[str, Tensor], Any]:
        def read() -> tuple[dict[str, Tensor], Any]:
            tensors, record = self.store.get(name)
            return {key: tensor.clone() for key, tensor in tensors.items()}, record  # or each would bring its file

        return self.ranks.first(read)


class Work:
    """A store whose entries are on the disk whole, or not at all."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def _path(self, name: str) -> Path:
        return self.folder / f"{name}.safetensors"

    def __contains__(self, name: str) -> bool:
        return self._path(name).exists()

    def put(self, name: str, tensors: Mapping[str, Tensor], record: Any = None) -> None:
        unfinished = self.folder / "unfinished"
        try:
            write_files({unfinished: tensors}, [tensors], record=json.dumps(record))
            unfinished.replace(self._path(name))
        finally:
            unfinished.unlink(missing_ok=True)

    def get(self, name: str) -> tuple[dict[str, Tensor], Any]:
        tensors, metadata = read_file(self._path(name))
        return tensors, json.loads(metadata["record"])

    def clear(self) -> None:
        self._path(_SETTINGS).unlink(missing_ok=True)  # first, so that nothing half cleared is trusted
        for path in self.folder.glob("*.safetensors"):
            path.unlink()

    def drop_drafts(self) -> None:
        """The half-written checkpoints of a job that was killed, which would fill the disk."""
        for path in self.folder.iterdir():
            if path.is_dir():
                shutil.rmtree(path)


@contextlib.contextmanager
def work_for(output: Path, settings: Mapping[str, Any], restart: bool) -> Iterator[Work]:
    """Beside `output`. It is removed when the job ends well, or has nothing to keep."""
    work = Work(output.with_name(f".{output.name[:32]}.{zlib.crc32(bytes(output)[-len(output.name) :]):08x}.partial"))
    work.folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(work.folder / _LOCK).acquire(timeout=0)
    except Timeout as error:
        raise ValueError(f"output {output} is being written by another qkit") from error
    with lock:
        settings = json.loads(json.dumps(settings))
        before = work.get(_SETTINGS)[1] if _SETTINGS in work else None
        if before != settings:
            if before is not None and not restart:
                key = next(key for key in {**settings, **before} if before.get(key) != settings.get(key))
                raise ValueError(
                    f"an unfinished job for {output} had other settings ({key} was {before.get(key)!r}, and is now "
                    f"{settings.get(key)!r}): repeat that command to finish it, or start again with --overwrite"
                )
            work.clear()
            work.put(_SETTINGS, {}, settings)
        work.drop_drafts()
        try:
            yield work
        except BaseException as error:
            if len(list(work.folder.glob("*.safetensors"))) == 1:
                shutil.rmtree(work.folder)
            elif isinstance(error, OSError):
                kept = f"the finished blocks are kept in {work.folder}, and the same command goes on from them"
                raise OSError(error.errno, f"{error.strerror or error}; {kept}") from error
            raise
        work.clear()
        shutil.rmtree(work.folder)
