"""The Viterbi search, in one pass and tail-biting."""

from types import ModuleType

import torch
from torch import Tensor

from ._checks import check_finite, check_float, check_indices, check_int, check_same_device, check_shape
from ._ops import OPS
from .code import MAX_L

# An input beyond this many times the largest value is searched as if it lay there. Its own choice barely changes,
# while its square would swamp the float32 costs of the whole sequence.
_REACH = 4


def _run_viterbi(kernels: ModuleType, x: Tensor, values: Tensor, K: int, overlap: Tensor | None) -> Tensor:
    if x.numel() == 0:
        return _new_path(x, values, K, overlap)
    values = values if values.dtype == torch.float16 else values.float()
    reach = _REACH * values.abs().amax().float()
    x = x.float().nan_to_num().clamp(-reach, reach).contiguous()
    return kernels.viterbi(x, values, K, None if overlap is None else overlap.int().contiguous())


def _new_path(x: Tensor, values: Tensor, K: int, overlap: Tensor | None) -> Tensor:
    return x.new_empty(x.shape[0], x.shape[1] // values.shape[1], dtype=torch.int32)


_viterbi = OPS.define(
    "viterbi", "(Tensor x, Tensor values, int K, Tensor? overlap) -> Tensor", _new_path, run=_run_viterbi
)


def check_sequences(x: Tensor, V: int) -> None:
    check_float("x", x)
    if x.dim() != 2 or x.shape[1] % V:
        raise ValueError(f"x must have shape [rows, T] with T a multiple of V={V}, got {list(x.shape)}")
    check_finite("x", x)


def viterbi(x: Tensor, values: Tensor, K: int, overlap: Tensor | None = None) -> Tensor:
    """One pass: for each row of x [rows, T], the int32 path [rows, T / V] of least squared error.

    Args:
        x: The sequences. They must be finite, which is checked (with a host sync) except inside a graph.
        values: [2^L, V], the values of every state, as from `Codebook.values()`.
        K: Bits per weight.
        overlap: [rows] integers. Admit only paths whose first state has these top L - K * V bits, and whose last
            state has them as its low bits. None leaves both ends free.
    """
    check_float("values", values)
    if values.dim() != 2 or values.shape[0] & (values.shape[0] - 1) or not 0 < values.shape[0] <= 1 << MAX_L:
        raise ValueError(f"values must have shape [2^L, V] with L at most {MAX_L}, got {list(values.shape)}")
    L, V = int(values.shape[0]).bit_length() - 1, values.shape[1]
    check_int("V (the width of values)", V, 1)
    check_int(f"K (as K * V < L, with V={V} and L={L})", K, 1, (L - 1) // V)
    check_finite("values", values)
    check_sequences(x, V)
    if overlap is not None:
        check_indices("overlap", overlap, L - K * V)
        check_shape("overlap", overlap, x.shape[:1])
        if x.shape[1] * K < L:
            raise ValueError(f"x must have at least L / K = {L} / {K} columns to take an overlap, got {x.shape[1]}")
    check_same_device("x", x, values=values, overlap=overlap)
    return _viterbi(x.detach(), values.detach(), K, overlap)


def free_path(x: Tensor, values: Tensor, K: int) -> Tensor:
    """`viterbi` with free ends, for arguments already checked."""
    return _viterbi(x, values, K, None)


def tail_biting_path(x: Tensor, values: Tensor, K: int, seam: int | None = None) -> Tensor:
    """Two passes: the first, across the seam where the ring closes, picks the overlap that the second is held to.

    The first pass sees about `seam` weights, or the whole ring.
    """
    V = values.shape[1]
    steps = x.shape[1] // V if seam is None else min(max(seam // V, 1), x.shape[1] // V)
    before = steps // 2
    across = x.roll(before * V, dims=1)[:, : steps * V]
    return _viterbi(x, values, K, free_path(across, values, K)[:, before] >> (K * V))
