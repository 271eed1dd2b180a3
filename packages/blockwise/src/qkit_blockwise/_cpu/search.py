"""What the C++ encoder needs to find the nearest code of a table."""

import functools
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._tables import buckets, builtin, ranking


class Search(NamedTuple):
    midpoints: Tensor
    order: Tensor | None  # None if the table ascends
    buckets: Tensor | None


def _buckets(midpoints: np.ndarray) -> Tensor | None:
    """Over all floats: a key is the bits with the sign flipped, or with all flipped if that was set."""
    bits = (
        (midpoints[np.isfinite(midpoints)] + np.float32(0)).view(np.int32).astype(np.int64)
    )  # the sum turns -0 into 0
    return buckets(np.where(bits < 0, ~bits, bits + 2**31), 32, 16, int(np.isneginf(midpoints).sum()))


@functools.lru_cache(maxsize=16)
def _search(table: bytes) -> Search:
    values = np.frombuffer(table, np.float32).copy()
    if not np.isfinite(values).all():
        raise ValueError(f"code must hold finite values, got {values[~np.isfinite(values)][0]}")
    midpoints, order = ranking(torch.from_numpy(values))
    midpoints[midpoints < -1], midpoints[midpoints >= 1] = -np.inf, np.inf  # in place of clamping values to [-1, 1]
    ascending = bool((order.diff() > 0).all())
    return Search(
        midpoints,
        None if ascending else order.to(torch.uint8),
        _buckets(midpoints.numpy()) if len(values) == 256 else None,
    )


def search_for(table: Tensor) -> Search:
    return _search(table.numpy().tobytes())


@functools.cache
def state_tables() -> tuple[Tensor | None, ...]:
    """The signed and the unsigned table, and then their buckets."""
    tables = [builtin(kind, torch.device("cpu")) for kind in ("signed", "unsigned")]
    return *tables, *(search_for(table).buckets for table in tables)
