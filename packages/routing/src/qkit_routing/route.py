"""From logits to sorted gates in one call."""

from typing import Any

from torch import Tensor

from . import reference
from ._ops import OPS
from .data import Routing, Sorted, new_sorted, routing_from
from .prune import local_experts, prune_routing
from .reference import PLAIN, SOFTMAX_OF_ALL, SOFTMAX_OF_CHOSEN
from .select import ARGUMENTS, checked_arguments, logits_gradient, topk_op, with_bitmatrix
from .sort import routing_from_bitmatrix, weights_gradient

_NAMES = "logits", "n_expts_act", "expt_indx"


def _keep(ctx: Any, inputs: tuple[Any, ...], output: Sorted) -> None:
    ctx.save_for_backward(*inputs[:2], output[2])
    ctx.k, ctx.weighting = inputs[-2:]


def _backward(ctx: Any, grad: Tensor, *_: Any) -> tuple[Tensor | None, ...]:
    x, given, positions = ctx.saved_tensors
    # Selecting again here spares the forward call an output.
    ids = topk_op(x.detach(), given, None, x.shape[0], ctx.k, PLAIN)[1].masked_fill(positions.view(-1, ctx.k) < 0, -1)
    return (
        logits_gradient(weights_gradient(grad, positions, ctx.k), x, ids, ctx.weighting),
        None,
        None,
        None,
        None,
        None,
    )


_route = OPS.define(
    "route",
    f"{ARGUMENTS} -> (Tensor, Tensor, Tensor, Tensor)",
    lambda x, given, limit, n_rows, k, weighting: new_sorted(x, x.shape[0] * k, x.shape[1]),
    _backward,
    _keep,
    shortcut=True,
)


def routing(
    logits: Tensor,
    n_expts_act: int,
    sm_first: bool = False,
    expt_indx: Tensor | None = None,
    simulated_ep: int = 1,
    n_rows: int | Tensor | None = None,
) -> Routing:
    """Picks each token's experts from logits [T, E], and sorts the gates by expert. Differentiable in the logits.

    Args:
        n_expts_act: k, from 1 to E.
        sm_first: Weigh by the softmax over all E logits, not over the chosen k.
        expt_indx, n_rows: As `y_indx` and `n_rows` of `topk`.
        simulated_ep: Keep only the first E / simulated_ep experts; see `prune_routing`.
    """
    arguments = checked_arguments(_NAMES, logits, n_expts_act, expt_indx, n_rows)
    weighting, n_experts, k = SOFTMAX_OF_ALL if sm_first else SOFTMAX_OF_CHOSEN, logits.shape[1], arguments[-1]
    if simulated_ep == 1:
        gate_scal, gates, positions, tables = _route(*arguments, weighting)
        return routing_from(gate_scal, gates, positions, tables, n_experts, k)
    local = local_experts(n_experts, simulated_ep)
    vals, ids, words = topk_op(*arguments, weighting)
    vals, ids, bitmatrix = prune_routing(*with_bitmatrix(vals, ids, words, n_rows), n_experts, simulated_ep)
    return routing_from_bitmatrix(bitmatrix, vals, ids, local, k)


def routing_torch(
    logits: Tensor,
    n_expts_act: int,
    sm_first: bool = False,
    expt_indx: Tensor | None = None,
    n_rows: int | Tensor | None = None,
) -> Routing:
    """`routing` in plain PyTorch."""
    arguments = checked_arguments(_NAMES, logits, n_expts_act, expt_indx, n_rows)
    parts = reference.route(*arguments, SOFTMAX_OF_ALL if sm_first else SOFTMAX_OF_CHOSEN)
    return routing_from(*parts, logits.shape[1], arguments[-1])
