"""Sorting gates by expert, and the schedule of a grouped matmul."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import reference
from ._checks import FLOATS, INTEGERS, MOST_EXPERTS, MOST_GATES, check_gates, check_n_rows, check_shaped, check_tensor
from ._ops import OPS
from ._runtime.checks import check_int
from .bitmatrix import Bitmatrix, check_bitmatrix
from .data import ExptData, Routing, Sorted, expt_data_from, new_sorted, routing_from, table_sizes


def weights_gradient(grad: Tensor, positions: Tensor, k: int) -> Tensor:
    """Each gate gets the gradient of its position, and a dropped gate 0."""
    return torch.where(positions >= 0, grad[positions.clamp(min=0)], 0).view(-1, k)


def _keep(ctx: Any, inputs: tuple[Any, ...], output: Sorted) -> None:
    ctx.save_for_backward(output[2])
    ctx.k = inputs[0].shape[1]


_sort = OPS.define(
    "sort",
    "(Tensor weights, Tensor ids, Tensor? expert_map, Tensor? limit, SymInt n_rows, int n_experts)"
    " -> (Tensor, Tensor, Tensor, Tensor)",
    lambda weights, ids, expert_map, limit, n_rows, n_experts: new_sorted(weights, ids.numel(), n_experts),
    lambda ctx, grad, *_: (weights_gradient(grad, ctx.saved_tensors[0], ctx.k), None, None, None, None, None),
    _keep,
)
_expt_data = OPS.define(
    "expt_data",
    "(Tensor hist, SymInt n_gates) -> Tensor",
    lambda hist, n_gates: hist.new_empty(sum(table_sizes(n_gates, hist.shape[0])), dtype=torch.int32),
)


def check_weights_and_ids(names: tuple[str, str, str], weights: Tensor, ids: Tensor, n_experts: int) -> int:
    """Returns n_experts."""
    check_tensor(names[0], weights, 2, FLOATS)
    check_shaped(names[1], ids, weights.shape, INTEGERS, weights)
    check_int(f"k (the width of {names[1]})", ids.shape[1], 1)
    check_gates(names[1], *ids.shape)
    return check_int(names[2], n_experts, 1, MOST_EXPERTS)


def routing_from_topk(weights: Tensor, ids: Tensor, n_experts: int, expert_map: Tensor | None = None) -> Routing:
    """The triple of `routing`, from weights and ids [T, k] that any router chose. Differentiable in the weights.

    Args:
        ids: One that is out of range, such as -1, is dropped. One repeated within a token makes separate gates.
        n_experts: How many experts are local.
        expert_map: From each global id to its local one, or to -1 for another rank's expert.
    """
    n_experts = check_weights_and_ids(("weights", "ids", "n_experts"), weights, ids, n_experts)
    if expert_map is not None:
        check_tensor("expert_map", expert_map, 1, INTEGERS, weights)
    gate_scal, gates, positions, tables = _sort(weights, ids, expert_map, None, ids.shape[0], n_experts)
    return routing_from(gate_scal, gates, positions, tables, n_experts, ids.shape[1])


def _sort_real_rows(expt_scal: Tensor, expt_indx: Tensor, n_expts_tot: int, bitmatrix: Bitmatrix) -> tuple[Sorted, int]:
    n_experts = check_weights_and_ids(("expt_scal", "expt_indx", "n_expts_tot"), expt_scal, expt_indx, n_expts_tot)
    check_bitmatrix(bitmatrix, expt_scal)  # its bits only repeat the ids, so just its number of rows is used
    return _sort(expt_scal, expt_indx, None, *check_n_rows(bitmatrix.shape[0], expt_scal), n_experts), n_experts


def routing_from_bitmatrix(
    bitmatrix: Bitmatrix, expt_scal: Tensor, expt_indx: Tensor, n_expts_tot: int, n_expts_act: int
) -> Routing:
    """The triple of `routing`, from the results of `topk`. Rows from `bitmatrix.shape[0]` on are dropped."""
    parts, n_experts = _sort_real_rows(expt_scal, expt_indx, n_expts_tot, bitmatrix)
    if n_expts_act != expt_indx.shape[1]:
        raise ValueError(f"n_expts_act must be the width of expt_indx ({expt_indx.shape[1]}), got {n_expts_act}")
    return routing_from(*parts, n_experts, expt_indx.shape[1])


def sort_tokens(expt_scal: Tensor, expt_indx: Tensor, n_expts_tot: int, bitmatrix: Bitmatrix) -> tuple[Tensor, ...]:
    """`routing_from_bitmatrix` as plain tensors.

    Returns:
        hist, gather.src_indx, gather.dst_indx, gate_scal, token_offs_raw, token_offs_pad and block_pid_map. Row i of
        the last two is for blocks of 16 << i.
    """
    (gate_scal, gates, positions, tables), n_experts = _sort_real_rows(expt_scal, expt_indx, n_expts_tot, bitmatrix)
    hist, starts, maps = tables.tensor_split([n_experts, n_experts + 5 * (n_experts + 1)])
    starts = starts.view(5, n_experts + 1)
    return hist, gates, positions, gate_scal, starts[0], starts[1:], maps.view(4, maps.shape[0] // 4)


def _compute_expt_data(run: Callable[..., Tensor], hist: Tensor | None, n_experts: int, n_gates: int) -> ExptData:
    if hist is None:
        return ExptData(None, None, None, None)
    n_experts, n_gates = (
        check_int("n_expts_tot", n_experts, 1, MOST_EXPERTS),
        check_int("n_gates", n_gates, 0, MOST_GATES),
    )
    check_shaped("expt_hist", hist, (n_experts,), INTEGERS, hist)
    if (
        hist.is_cpu
        and not torch.compiler.is_compiling()
        and not (hist.long().min() >= 0 and hist.long().sum() <= n_gates)
    ):
        raise ValueError(f"expt_hist must hold counts that add up to at most n_gates={n_gates}, got {hist}")
    return expt_data_from(run(hist, n_gates), n_gates, n_experts)


def compute_expt_data(expt_hist: Tensor | None, n_expts_tot: int, n_gates: int) -> ExptData:
    """The schedule for a histogram [E]. `n_gates` is the capacity: at least its sum, which a GPU does not check."""
    return _compute_expt_data(_expt_data, expt_hist, n_expts_tot, n_gates)


def compute_expt_data_torch(hist: Tensor | None, n_expts_tot: int, n_gates: int) -> ExptData:
    """`compute_expt_data` in plain PyTorch."""
    return _compute_expt_data(reference.expt_data, hist, n_expts_tot, n_gates)
