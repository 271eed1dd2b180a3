"""What the C++ encoder needs to find the nearest code of a table."""

import functools
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._tables import builtin, ranking


class Search(NamedTuple):
    midpoints: Tensor
    order: Tensor | None  # None if the table ascends
    buckets: Tensor | None


def _buckets(midpoints: np.ndarray) -> Tensor | None:
    """A table that gives the nearest code in one lookup; None if two midpoints are too close for that.

    A float's *key* is an unsigned integer that orders as it does, and the key's top 16 bits name its bucket. A bucket
    holds at most one midpoint, so its entry can be chosen such that (entry + key) >> 16 is the count of midpoints below
    the bucket, plus a carry exactly when the key is above that midpoint.
    """
    bits = (midpoints[np.isfinite(midpoints)] + np.float32(0)).view(np.int32).astype(np.int64)  # the sum turns -0 into 0
    keys = np.where(bits < 0, ~bits, bits + 2**31)
    homes, buckets = keys >> 16, np.arange(2**16)
    if (np.diff(homes) == 0).any():
        return None
    entries = (np.isneginf(midpoints).sum() + np.searchsorted(homes, buckets) - buckets) << 16
    entries[homes] += 0xFFFF - (keys & 0xFFFF)
    return torch.from_numpy(entries.astype(np.int32))


@functools.lru_cache(maxsize=16)
def _search(table: bytes) -> Search:
    values = np.frombuffer(table, np.float32).copy()
    if not np.isfinite(values).all():
        raise ValueError(f"code must hold finite values, got {values[~np.isfinite(values)][0]}")
    midpoints, order = ranking(torch.from_numpy(values))
    midpoints[midpoints < -1], midpoints[midpoints >= 1] = -np.inf, np.inf  # in place of clamping values to [-1, 1]
    ascending = bool((order.diff() > 0).all())
    buckets = _buckets(midpoints.numpy()) if len(values) == 256 else None
    return Search(midpoints, None if ascending else order.to(torch.uint8), buckets)


def search_for(table: Tensor) -> Search:
    return _search(table.numpy().tobytes())


@functools.cache
def state_tables() -> tuple[Tensor | None, ...]:
    """The signed and the unsigned table, and then their buckets."""
    tables = [builtin(kind, torch.device("cpu")) for kind in ("signed", "unsigned")]
    return *tables, *(search_for(table).buckets for table in tables)
