"""The tables that map codes to values."""

import functools

import numpy as np
import torch
from torch import Tensor

_NF4_NEGATIVE = [-1, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036]
_NF4_POSITIVE = [0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1]
_FP4_TWELFTHS = [0, 0.0625, 8, 12, 4, 6, 2, 3]
SIZES = {"signed": 256, "unsigned": 256, "nf4": 16, "fp4": 16}


def _dynamic(signed: bool) -> np.ndarray:
    """The centres of equal cells in each of seven decades. Each rounding is part of the format."""
    values = [np.array([0, 1], np.float32)]
    for decade in range(7):
        cells = 2 ** (decade + (not signed))
        start, j = np.float32(0.1), np.arange(cells + 1, dtype=np.float64)
        width = float((np.float32(1) - start) / np.float32(cells))
        edges = np.where(j < (cells + 1) // 2, float(start) + j * width, 1 - (cells - j) * width).astype(np.float32)
        centres = (edges[:-1] + edges[1:]) / np.float32(2) * np.float32(10.0 ** (decade - 6))
        values += [centres, -centres] if signed else [centres]
    return np.sort(np.concatenate(values))


@functools.cache
def builtin(kind: str, device: torch.device) -> Tensor:
    """The package's own copy of a table. It is never handed out."""
    if kind == "nf4":
        values = np.array([*_NF4_NEGATIVE, 0, *_NF4_POSITIVE], np.float32)
    elif kind == "fp4":
        values = np.array(_FP4_TWELFTHS + [-value for value in _FP4_TWELFTHS], np.float32) / np.float32(12)
    else:
        values = _dynamic(kind == "signed")
    return torch.from_numpy(values).to(device)


def ranking(table: Tensor) -> tuple[Tensor, Tensor]:
    """The midpoints between a table's values in ascending order, and the code at each position between them."""
    values, order = table.sort(stable=True)
    return (values[:-1] + values[1:]) / 2, order


def buckets(keys: np.ndarray, key_bits: int, shift: int, below: int = 0) -> Tensor | None:
    """A table that counts the midpoints below a value in one lookup; None if two are too close for that.

    A value's *key* is an unsigned integer that orders as it does, and `key >> shift` is its bucket. `keys` are those of
    the midpoints. A bucket holds at most one, so its entry can be such that `(entry + key) >> shift` is the count of
    midpoints in earlier buckets (and `below`), plus a carry exactly when the key is above the bucket's own.
    """
    homes, every = keys >> shift, np.arange(1 << key_bits - shift)
    if (np.diff(homes) == 0).any():
        return None
    entries = (below + np.searchsorted(homes, every) - every) << shift
    entries[homes] += ~keys & (1 << shift) - 1
    return torch.from_numpy(entries.astype(np.int32))
