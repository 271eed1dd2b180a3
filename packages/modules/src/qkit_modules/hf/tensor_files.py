"""Reads and writes safetensors files a tensor at a time, with checksums.

The library wants all tensors in memory to write them. To read, it maps the file, so that tensors change or vanish if
the file does.
"""

import contextlib
import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import torch
import xxhash
from huggingface_hub import split_state_dict_into_shards_factory
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor

from .folder import INDEX, first_line

SHARD_BYTES = 5 * 10**9
# In each file's metadata: the `checksum` of every tensor in all the files, sorted and joined.
CHECKSUMS, _DIGITS = "qkit_checksums_v1", 16
KINDS = {
    torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16", torch.bool: "BOOL",
    torch.int64: "I64", torch.int32: "I32", torch.int16: "I16", torch.int8: "I8", torch.uint8: "U8",
    torch.float8_e4m3fn: "F8_E4M3", torch.float8_e5m2: "F8_E5M2", torch.float8_e8m0fnu: "F8_E8M0",
}  # fmt: skip


def _bytes_of(tensor: Tensor) -> memoryview:
    flat = tensor.detach().cpu().resolve_neg().contiguous().view(-1)
    return flat.view(torch.uint8).numpy().data if len(flat) else memoryview(b"")


def checksum(name: str, tensor: Tensor) -> str:
    digest = xxhash.xxh3_64(f"{name} {tensor.dtype} {list(tensor.shape)} ".encode())
    digest.update(_bytes_of(tensor))
    return digest.hexdigest()


class DamagedError(ValueError):
    """A file does not hold what was written to it, or what it held before."""


class LazyTensors(Mapping[str, Tensor]):
    """Each lookup makes one tensor, in memory of its own.

    Attributes:
        shapes: Every tensor, on the meta device.
    """

    shapes: dict[str, Tensor]

    def __iter__(self) -> Iterator[str]:
        return iter(self.shapes)

    def __len__(self) -> int:
        return len(self.shapes)

    def __contains__(self, name: object) -> bool:
        return name in self.shapes


class TensorFiles(LazyTensors):
    """A tensor that is read is held to its checksum, and to any earlier read of it."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self.paths, self.shapes = paths, dict[str, Tensor]()
        self._stamps = self._stamp()
        self._places: dict[str, tuple[Path, int]] = {}
        self._listed: dict[Path, set[str]] = {}
        self._seen: dict[str, str] = {}
        for path in paths:
            self._open(path)
        if odd := [path for path, listed in self._listed.items() if listed != next(iter(self._listed.values()))]:
            raise DamagedError(
                f"{odd[0]} lists other checksums than {next(iter(self._listed))}: they are of two models"
            )

    def _open(self, path: Path) -> None:
        try:
            with safe_open(path, "pt") as library:  # it checks the header
                self.shapes |= {name: library.get_tensor(name).to("meta") for name in library.keys()}  # noqa: SIM118
        except SafetensorError as error:
            raise DamagedError(f"{path} is damaged or cut short: {first_line(error)}") from error
        with path.open("rb") as file:
            header = json.loads(file.read(length := int.from_bytes(file.read(8), "little")))
        if (listed := (header.pop("__metadata__", None) or {}).get(CHECKSUMS)) is not None:
            self._listed[path] = {listed[i : i + _DIGITS] for i in range(0, len(listed), _DIGITS)}
        self._places |= {name: (path, 8 + length + entry["data_offsets"][0]) for name, entry in header.items()}

    def _stamp(self) -> list[tuple[int, ...]]:
        return [(s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in map(Path.stat, self.paths)]

    @property
    def has_checksums(self) -> bool:
        return len(self._listed) == len(self.paths)

    def __getitem__(self, name: str) -> Tensor:
        (path, start), tensor = self._places[name], torch.empty_like(self.shapes[name], device="cpu")
        changed = f"{path} changed while qkit was using it"
        try:
            with path.open("rb") as file:
                file.seek(start)
                is_whole = not tensor.nbytes or file.readinto(_bytes_of(tensor)) == tensor.nbytes
        except FileNotFoundError as error:
            raise DamagedError(f"{changed}: it is gone") from error
        if not is_whole or self._seen.setdefault(name, found := checksum(name, tensor)) != found:
            raise DamagedError(f"{changed}: {name} is no longer what it was")
        if found not in self._listed.get(path, [found]):
            raise DamagedError(f"{path} is damaged: {name} does not match its checksum")
        return tensor

    def identity(self) -> str:
        """A digest of all the tensors, whichever files hold them. From here on, none can change unnoticed."""
        for name in self.shapes.keys() - self._seen.keys():
            self[name]
        return xxhash.xxh3_128_hexdigest("".join(sorted(self._seen.values())).encode())

    def check_unchanged(self) -> None:
        """After `identity`. Times and sizes only say whether the contents must be read again."""
        if self._stamp() != self._stamps and TensorFiles(self.paths).identity() != self.identity():
            raise DamagedError(f"{self.paths[0].parent} changed while qkit was using it")

    def mapped(self) -> dict[str, Tensor]:
        """All tensors at once, unchecked. They take no memory until they are used."""
        return {name: tensor for path in self.paths for name, tensor in load_file(path).items()}


def _header(shapes: Mapping[str, Tensor], checksums: str) -> tuple[bytes, dict[str, int]]:
    """The start of the file, and each tensor's place in it. The widest types come first, which aligns them all."""
    entries, starts, end = dict[str, object](__metadata__={"format": "pt", CHECKSUMS: checksums}), {}, 0
    for name, tensor in sorted(shapes.items(), key=lambda item: (-item[1].itemsize, item[0])):
        starts[name], end = end, end + tensor.nbytes
        entries[name] = {
            "dtype": KINDS[tensor.dtype],
            "shape": list(tensor.shape),
            "data_offsets": [starts[name], end],
        }
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text, {name: 8 + len(text) + start for name, start in starts.items()}


def write_files(files: Mapping[Path, Mapping[str, Tensor]], batches: Iterable[Mapping[str, Tensor]]) -> None:
    """`files` gives each file's tensors, of which only shapes and dtypes are read. `batches` brings their values."""
    with contextlib.ExitStack() as stack:
        places: dict[str, tuple[BinaryIO, int, Tensor]] = {}
        opened: list[BinaryIO] = [stack.enter_context(path.open("wb")) for path in files]
        room, checksums = "0" * _DIGITS * sum(map(len, files.values())), []
        for file, shapes in zip(opened, files.values(), strict=True):
            places |= {name: (file, start, shapes[name]) for name, start in _header(shapes, room)[1].items()}
        for batch in batches:
            for name, tensor in batch.items():
                (file, start, promised), tensor = places.pop(name), tensor.cpu()
                assert (tensor.shape, tensor.dtype) == (promised.shape, promised.dtype), name
                file.seek(start)
                file.write(_bytes_of(tensor))
                checksums.append(checksum(name, tensor))
        assert not places, f"no values came for {next(iter(places))}"
        for file, shapes in zip(opened, files.values(), strict=True):
            file.seek(0)
            file.write(_header(shapes, "".join(sorted(checksums)))[0])
            file.flush()
            os.fsync(file.fileno())


def _split(shapes: Mapping[str, Tensor]) -> Any:
    return split_state_dict_into_shards_factory(
        dict(sorted(shapes.items())),
        get_storage_size=lambda tensor: tensor.nbytes,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=SHARD_BYTES,
    )


def size_on_disk(shapes: Mapping[str, Tensor]) -> int:
    """Of the weight files that `write_weights` would make."""
    room, shards = "0" * _DIGITS * len(shapes), _split(shapes).filename_to_tensors.values()
    headers = sum(len(_header({name: shapes[name] for name in names}, room)[0]) for names in shards)
    return headers + sum(tensor.nbytes for tensor in shapes.values())


def write_weights(folder: Path, shapes: Mapping[str, Tensor], batches: Iterable[Mapping[str, Tensor]]) -> None:
    """As one file, or as shards with an index."""
    shards = (split := _split(shapes)).filename_to_tensors.items()
    write_files({folder / file: {name: shapes[name] for name in names} for file, names in shards}, batches)
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        (folder / INDEX).write_text(json.dumps(index, indent=1))
