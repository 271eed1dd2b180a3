"""The folder in which an unfinished job keeps its finished blocks, so that the same command can take it up again."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from ..checkpoints.destination import working_beside
from ..hf.tensor_files import DamagedError, TensorFiles, write_files
from .ranks import Ranks

_SETTINGS, _RECORD = "settings", "/"  # no tensor has that name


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
        return self.ranks.first(lambda: self.store.get(name))


class Work:
    """A store on the disk. An entry that is damaged counts as absent, and so is made again."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._sound: set[str] = set()

    def _path(self, name: str) -> Path:
        return self.folder / f"{name}.safetensors"

    def __contains__(self, name: str) -> bool:
        if name not in self._sound and self._path(name).exists():
            with contextlib.suppress(DamagedError):
                self.get(name)
        return name in self._sound

    def put(self, name: str, tensors: Mapping[str, Tensor], record: Any = None) -> None:
        # As a tensor, the record gets a checksum too.
        tensors = {**tensors, _RECORD: torch.frombuffer(bytearray(json.dumps(record).encode()), dtype=torch.uint8)}
        unfinished = self.folder / "unfinished"
        try:
            write_files({unfinished: tensors}, [tensors])
            unfinished.replace(self._path(name))
        finally:
            unfinished.unlink(missing_ok=True)
        self._sound.add(name)

    def get(self, name: str) -> tuple[dict[str, Tensor], Any]:
        try:
            if not (files := TensorFiles([self._path(name)])).has_checksums:
                raise DamagedError(f"{self._path(name)} has lost its checksums")
            tensors = dict(files)
        except (DamagedError, FileNotFoundError) as error:
            raise DamagedError(f"{error}; the same command makes it again, and goes on") from error
        self._sound.add(name)
        record = json.loads(tensors.pop(_RECORD).numpy().tobytes())
        return tensors, record

    def clear(self) -> None:
        self._path(_SETTINGS).unlink(missing_ok=True)  # first, so that nothing half cleared is trusted
        for path in self.folder.glob("*.safetensors"):
            path.unlink()
        self._sound.clear()


@contextlib.contextmanager
def work_for(output: Path, settings: Mapping[str, Any], restart: bool) -> Iterator[Work]:
    """Beside `output`. It is removed when the job ends well, or has nothing to keep."""
    with working_beside(output) as folder:
        work, settings = Work(folder), json.loads(json.dumps(settings))
        (folder / "unfinished").unlink(missing_ok=True)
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
        try:
            yield work
        except BaseException as error:
            if len(list(folder.glob("*.safetensors"))) == 1:
                work.clear()
            elif isinstance(error, OSError):
                kept = f"the finished blocks are kept in {folder}, and the same command goes on from them"
                raise OSError(error.errno, f"{error.strerror or error}; {kept}", error.filename) from error
            raise
        work.clear()
