"""For products whose rows are sorted by expert."""

import torch
from torch import Tensor


def expert_of_each_row(counts: Tensor, rows: int) -> Tensor:
    """A row after the last expert's gets the number of experts."""
    ends = counts.long().clamp(0, rows).cumsum(0)
    return torch.searchsorted(ends, torch.arange(rows, device=counts.device), right=True)


def sum_by(rows: Tensor, index: Tensor, count: int) -> Tensor:
    """The sum of the rows at each index below `count`, in float32 or better. Other indices are dropped."""
    index = index.where((index >= 0) & (index < count), count)
    rows = rows.to(torch.promote_types(rows.dtype, torch.float32))
    return rows.new_zeros(count + 1, rows.shape[1]).index_add(0, index, rows)[:count]


def as_int32(indices: Tensor | None) -> Tensor | None:
    if indices is not None and indices.dtype == torch.int64:
        indices = indices.clamp(-1, 2**31 - 1)  # what is out of range must not wrap back into it
    return None if indices is None else indices.int().contiguous()
