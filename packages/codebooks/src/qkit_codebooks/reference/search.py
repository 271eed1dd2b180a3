"""The Viterbi search."""

import torch
from torch import Tensor


def viterbi(x: Tensor, values: Tensor, K: int, overlap: Tensor | None = None) -> Tensor:
    """The int32 path [rows, T / V] of least squared error, with float32 costs; ties go to the smallest state."""
    (count, V), rows = values.shape, len(x)
    k, steps = K * V, x.shape[1] // V
    overlaps = count >> k
    x, values = x.float().reshape(rows, steps, V), values.float()
    every = torch.arange(overlaps, device=x.device)
    closed = None if overlap is None else torch.where(every == overlap[:, None], 0.0, torch.inf).float()

    # `best` is the least cost of reaching each overlap, the low L - k bits of a state.
    best = x.new_zeros(rows, overlaps) if closed is None else closed
    branches = []
    for t in range(steps):
        error = sum((values[:, v] - x[:, t, v, None]).square() for v in range(V))
        cost = (error + best.repeat_interleave(1 << k, dim=1)).view(rows, 1 << k, overlaps)
        best, branch = cost.min(dim=1)
        branches.append(branch)

    path = [(cost if closed is None else cost + closed[:, None]).flatten(1).argmin(dim=1)]
    for branch in reversed(branches[:-1]):
        shared = path[-1] >> k
        path.append(branch.gather(1, shared[:, None])[:, 0] * overlaps + shared)
    return torch.stack(path[::-1], dim=1).int()
