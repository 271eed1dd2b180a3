"""Writes safetensors files a tensor at a time, where the library wants them all in memory at once."""

import contextlib
import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import BinaryIO

import torch
from huggingface_hub import split_state_dict_into_shards_factory
from torch import Tensor

from .folder import INDEX

SHARD_BYTES = 5 * 10**9
_KINDS = {
    torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16", torch.bool: "BOOL",
    torch.int64: "I64", torch.int32: "I32", torch.int16: "I16", torch.int8: "I8", torch.uint8: "U8",
    torch.float8_e4m3fn: "F8_E4M3", torch.float8_e5m2: "F8_E5M2",
}  # fmt: skip


def _header(shapes: Mapping[str, Tensor], metadata: Mapping[str, str]) -> tuple[bytes, dict[str, int]]:
    """The start of the file, and each tensor's place in it. The widest types come first, which aligns them all."""
    entries, starts, end = dict[str, object](__metadata__=dict(metadata)), {}, 0
    for name, tensor in sorted(shapes.items(), key=lambda item: (-item[1].itemsize, item[0])):
        starts[name], end = end, end + tensor.nbytes
        entries[name] = {
            "dtype": _KINDS[tensor.dtype],
            "shape": list(tensor.shape),
            "data_offsets": [starts[name], end],
        }
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text, {name: 8 + len(text) + start for name, start in starts.items()}


def write_files(
    files: Mapping[Path, Mapping[str, Tensor]], batches: Iterable[Mapping[str, Tensor]], **metadata: str
) -> None:
    """`files` gives each file's tensors, of which only shapes and dtypes are read. `batches` brings their values."""
    with contextlib.ExitStack() as stack:
        places: dict[str, tuple[BinaryIO, int, Tensor]] = {}
        opened: list[BinaryIO] = [stack.enter_context(path.open("wb")) for path in files]
        for file, shapes in zip(opened, files.values(), strict=True):
            header, starts = _header(shapes, {"format": "pt", **metadata})
            file.write(header)
            places |= {name: (file, start, shapes[name]) for name, start in starts.items()}
        for batch in batches:
            for name, tensor in batch.items():
                file, start, promised = places.pop(name)
                assert (tensor.shape, tensor.dtype) == (promised.shape, promised.dtype), name
                file.seek(start)
                file.write(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
        assert not places, f"no values came for {next(iter(places))}"
        for file in opened:
            file.flush()
            os.fsync(file.fileno())


def write_weights(folder: Path, shapes: Mapping[str, Tensor], batches: Iterable[Mapping[str, Tensor]]) -> None:
    """As one file, or as shards with an index."""
    split = split_state_dict_into_shards_factory(
        dict(sorted(shapes.items())),
        get_storage_size=lambda tensor: tensor.nbytes,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=SHARD_BYTES,
    )
    shards = split.filename_to_tensors.items()
    write_files({folder / file: {name: shapes[name] for name in names} for file, names in shards}, batches)
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        (folder / INDEX).write_text(json.dumps(index, indent=1))
