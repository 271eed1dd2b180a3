"""Dropping the gates whose bits are clear."""

from typing import Any

import torch
from torch import Tensor

from . import reference
from ._checks import FLOATS, check_gates, check_shaped, check_tensor
from ._ops import OPS
from ._runtime.checks import check_int
from .bitmatrix import Bitmatrix, check_bitmatrix, check_words
from .sort import check_weights_and_ids

_SIGNED = (torch.int8, torch.int16, torch.int32, torch.int64)


def _backward(ctx: Any, grad: Tensor, _: Any) -> tuple[Tensor | None, ...]:
    kept = reference.kept_slots(*ctx.saved_tensors)
    return torch.where(kept, grad.gather(1, (kept.cumsum(1) - 1).clamp(min=0)), 0), None, None, None


_compact = OPS.define(
    "compact",
    "(Tensor values, Tensor ids, Tensor words, int sentinel) -> (Tensor, Tensor)",
    lambda values, ids, words, sentinel: (values.new_empty(values.shape), ids.new_empty(ids.shape)),
    _backward,
    lambda ctx, inputs, output: ctx.save_for_backward(*inputs[1:3]),
)


def _checked(yv: Tensor, yi: Tensor, bitmask: Bitmatrix | Tensor, sentinel: int) -> tuple[Tensor, Tensor, Tensor, int]:
    check_tensor("yv", yv, 2, FLOATS + _SIGNED)
    check_shaped("yi", yi, yv.shape, _SIGNED, yv)
    check_gates("yi", *yi.shape)
    words = check_words("bitmask", bitmask, yv) if isinstance(bitmask, Tensor) else check_bitmatrix(bitmask, yv)
    most = min(torch.iinfo(t.dtype).max for t in (yv, yi, words) if not t.is_floating_point())
    return yv, yi, words, check_int("sentinel", sentinel, -most - 1, most)


def compaction(yv: Tensor, yi: Tensor, bitmask: Bitmatrix | Tensor, sentinel: int = -1) -> tuple[Tensor, Tensor]:
    """In each row of values and ids [T, k], moves the entries whose id has its bit set to the front, in their order.

    The other slots of both results hold `sentinel`. Differentiable in the values.
    """
    return _compact(*_checked(yv, yi, bitmask, sentinel))


def compaction_torch(yv: Tensor, yi: Tensor, bitmask: Bitmatrix | Tensor, sentinel: int = -1) -> tuple[Tensor, Tensor]:
    """`compaction` in plain PyTorch."""
    return reference.compact(*_checked(yv, yi, bitmask, sentinel))


def local_experts(n_experts: int, simulated_ep: int) -> int:
    if n_experts % check_int("simulated_ep", simulated_ep, 1):
        raise ValueError(f"simulated_ep must divide the number of experts ({n_experts}), got {simulated_ep}")
    return n_experts // simulated_ep


def prune_routing(
    expt_scal: Tensor, expt_indx: Tensor, bitmatrix: Bitmatrix, n_expts_tot: int, simulated_ep: int
) -> tuple[Tensor, Tensor, Bitmatrix]:
    """Keeps the gates of rank 0 in an expert-parallel group of `simulated_ep`, compacted and not renormalised.

    The arguments are left as they were.
    """
    n_experts = check_weights_and_ids(("expt_scal", "expt_indx", "n_expts_tot"), expt_scal, expt_indx, n_expts_tot)
    local, words = local_experts(n_experts, simulated_ep), check_bitmatrix(bitmatrix, expt_scal)
    bits = (local - 32 * torch.arange(words.shape[1], device=words.device)).clamp(0, 32)
    words = words & ((torch.ones_like(bits) << bits) - 1).int()
    return *compaction(expt_scal, expt_indx, words), Bitmatrix(words.view(torch.uint32), [bitmatrix.shape[0], local])
