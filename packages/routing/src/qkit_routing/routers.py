"""The routers of Mixtral, Qwen and DeepSeek."""

import math
from typing import Any

import torch
from torch import Tensor

from ._checks import FLOATS, check_logits, check_shaped
from ._ops import OPS
from ._runtime.checks import check_int
from .reference import scores_of


def _fake(logits: Tensor, bias: Tensor | None, k: int, *_: Any) -> tuple[Tensor, Tensor]:
    shape = logits.shape[0], k
    return logits.new_empty(shape, dtype=torch.float32), logits.new_empty(shape, dtype=torch.int32)


def _keep(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    logits, _, _, ctx.sigmoid, _, _, ctx.renormalize, ctx.scale = inputs
    ctx.save_for_backward(logits, output[1])


def _backward(ctx: Any, grad: Tensor, _: Any) -> tuple[Tensor | None, ...]:
    logits, ids = ctx.saved_tensors
    scores, ids, grad = scores_of(logits, ctx.sigmoid), ids.long(), grad * ctx.scale
    if ctx.renormalize:
        chosen = scores.gather(1, ids)
        total = chosen.sum(1, keepdim=True) + 1e-20
        grad = (grad - (grad * chosen).sum(1, keepdim=True) / total) / total
    spread = torch.zeros_like(scores).scatter(1, ids, grad)
    inner = spread * scores if ctx.sigmoid else (spread * scores).sum(1, keepdim=True)
    return (scores * (spread - inner)).to(logits.dtype), *[None] * 7


_select = OPS.define(
    "select",
    "(Tensor logits, Tensor? bias, int k, bool sigmoid, int n_group, int topk_group, bool renormalize, float scale)"
    " -> (Tensor, Tensor)",
    _fake,
    _backward,
    _keep,
)


def select_experts(
    logits: Tensor,
    k: int,
    *,
    scoring: str = "softmax",
    bias: Tensor | None = None,
    n_group: int = 1,
    topk_group: int = 1,
    renormalize: bool = True,
    scale: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """Float32 weights and ascending int32 ids [T, k], for `routing_from_topk`. Differentiable in the logits.

    Args:
        scoring: "softmax" over all experts, or "sigmoid".
        bias: [E], added to the scores to choose the experts, but not part of their weights.
        n_group, topk_group: Choose only within the best topk_group of n_group equal runs of experts. A group counts
            as its best score, or with a bias as the sum of its best two.
        renormalize: Divide a token's weights by their sum.
        scale: Multiplies the weights last.
    """
    k, experts = check_logits("logits", logits, "k", k), logits.shape[1]
    if scoring not in ("softmax", "sigmoid"):
        raise ValueError(f"scoring must be 'softmax' or 'sigmoid', got {scoring!r}")
    n_group = check_int("n_group", n_group, 1)
    if experts % n_group:
        raise ValueError(f"n_group must divide the number of experts ({experts}), got {n_group}")
    topk_group = check_int("topk_group", topk_group, 1, n_group)
    check_int("k (with topk_group groups to choose from)", k, 1, topk_group * experts // n_group)
    if not -math.inf < scale < math.inf:
        raise ValueError(f"scale must be finite, got {scale}")
    if bias is not None:
        check_shaped("bias", bias, (experts,), FLOATS, logits)
        bias = bias.detach()
    return _select(logits, bias, k, scoring == "sigmoid", n_group, topk_group, bool(renormalize), float(scale))
