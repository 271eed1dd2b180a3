"""Top-k."""

from typing import Any

import torch
from torch import Tensor

from . import reference
from ._checks import INTEGERS, check_logits, check_n_rows, check_shaped
from ._ops import OPS
from .bitmatrix import Bitmatrix
from .reference import PLAIN, SOFTMAX_OF_ALL, SOFTMAX_OF_CHOSEN

ARGUMENTS = "(Tensor x, Tensor? given, Tensor? limit, SymInt n_rows, int k, int weighting)"


def logits_gradient(grad: Tensor, x: Tensor, ids: Tensor, weighting: int) -> Tensor:
    """From the gradient of the weights [T, k]. The selection is a constant, and a dropped gate takes no part."""
    live, places, logits = ids >= 0, ids.long().clamp(min=0), x.float()
    grad = torch.where(live, grad.float(), 0)
    if weighting == SOFTMAX_OF_CHOSEN:
        y = logits.gather(1, places).masked_fill(~live, -torch.inf).softmax(1)
        grad = torch.where(live, y * (grad - (y * grad).sum(1, keepdim=True)), 0)
    spread = torch.zeros_like(logits).scatter_add(1, places, grad)
    if weighting == SOFTMAX_OF_ALL:
        p = logits.softmax(1)
        spread = torch.where(live.any(1, keepdim=True), p * (spread - (p * spread).sum(1, keepdim=True)), 0)
    return spread.to(x.dtype)


def _fake(x: Tensor, given: Tensor | None, limit: Tensor | None, n_rows: int, k: int, weighting: int) -> Any:
    tokens, words = x.shape[0], (x.shape[1] + 31) // 32
    return (
        x.new_empty(tokens, k),
        x.new_empty(tokens, k, dtype=torch.int16),
        x.new_empty(tokens, words, dtype=torch.int32),
    )


def _keep(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(inputs[0], output[1])
    ctx.weighting = inputs[-1]


def _backward(ctx: Any, grad: Tensor, *_: Any) -> tuple[Tensor | None, ...]:
    x, ids = ctx.saved_tensors
    return logits_gradient(grad, x, ids, ctx.weighting), None, None, None, None, None


topk_op = OPS.define("topk", f"{ARGUMENTS} -> (Tensor, Tensor, Tensor)", _fake, _backward, _keep)


def checked_arguments(
    names: tuple[str, str, str], x: Tensor, k: int, given: Tensor | None, n_rows: int | Tensor | None
) -> tuple[Tensor, Tensor | None, Tensor | None, int, int]:
    """An op's arguments up to `k`. `names` are the caller's for x, k and the ids."""
    k = check_logits(names[0], x, names[1], k)
    if given is not None:
        check_shaped(names[2], given, (x.shape[0], k), INTEGERS, x)
    return x, given, *check_n_rows(n_rows, x), k


def with_bitmatrix(
    vals: Tensor, ids: Tensor, words: Tensor, n_rows: int | Tensor | None
) -> tuple[Tensor, Tensor, Bitmatrix]:
    shape = [words.shape[0] if n_rows is None else n_rows, 32 * words.shape[1]]
    return vals, ids, Bitmatrix(words.view(torch.uint32), shape)


def topk(
    x: Tensor,
    k: int,
    apply_softmax: bool = True,
    dim: int = 1,
    return_bitmatrix: bool = True,
    y_indx: Tensor | None = None,
    n_rows: int | Tensor | None = None,
) -> tuple[Tensor, Tensor, Bitmatrix]:
    """The k largest of each row of x [T, E]: their values, their int16 ids in ascending order, and those as bits.

    NaN ranks highest, -0 equals 0, and the lower id wins a tie.

    Args:
        apply_softmax: Return the softmax of the k values.
        dim, return_bitmatrix: Only the defaults exist.
        y_indx: [T, k] ids to use instead, in their order. One outside [0, E) is dropped: it reads -1, with value 0.
        n_rows: Only the first n_rows rows are real, and the gates of the others are dropped. May be a one-element
            tensor on the device.
    """
    if dim not in (1, -1) or not return_bitmatrix:
        raise ValueError(f"dim must be 1 and return_bitmatrix True, got {dim} and {return_bitmatrix}")
    arguments = checked_arguments(("x", "k", "y_indx"), x, k, y_indx, n_rows)
    vals, ids, words = topk_op(*arguments, SOFTMAX_OF_CHOSEN if apply_softmax else PLAIN)
    return with_bitmatrix(vals, ids, words, n_rows)


def topk_torch(
    vals: Tensor, k: int, expt_indx: Tensor | None, has_user_provided_indx: bool = False
) -> tuple[Tensor, Tensor]:
    """In plain PyTorch, the k largest of each row, best first, and their int32 ids; or the values at `expt_indx`."""
    if has_user_provided_indx and expt_indx is None:
        raise ValueError("expt_indx must be a tensor when has_user_provided_indx is set, got None")
    _, given, _, rows, k = checked_arguments(
        ("vals", "k", "expt_indx"), vals, k, expt_indx if has_user_provided_indx else None, None
    )
    values, ids, _ = reference.topk(
        vals, reference.best_first(vals, k) if given is None else given, None, rows, k, PLAIN
    )
    return values, ids.int()
