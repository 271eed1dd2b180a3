"""Sums x xᵀ over the inputs of layers and experts, from forward hooks."""

from typing import Any

import torch
from torch import Tensor, nn

from ...hf.experts import activation_of, biases, dense_stack, is_experts, routed_inputs, stack_names

_PANEL = 256
# An expert's Hessian starts from this many made-up tokens per input, so that one with few real ones is still sound.
_PRIOR_TOKENS = 0.25
# A correction fitted on few tokens per input is mostly noise: at this many it is halved.
_DRIFT_TOKENS, _DRIFT_DAMPING = 4, 0.01


def as_rows(x: Tensor) -> Tensor:
    """A GPU's tensor cores multiply bfloat16 exactly and sum in float32, which is many times as fast."""
    rows = x.reshape(-1, x.shape[-1])
    return rows if rows.is_cuda and rows.dtype == torch.bfloat16 else rows.float()


def outer_sum(a: Tensor, b: Tensor) -> Tensor:
    """aᵀ b in float32, for results of `as_rows`."""
    return a.T @ b if a.dtype == torch.float32 else torch.mm(a.T, b, out_dtype=torch.float32)


def _add_lower_triangle(total: Tensor, rows: Tensor) -> Tensor:
    panel = _PANEL if rows.dtype == torch.float32 else 8 * _PANEL
    for start in range(0, len(total), panel):
        end = start + panel
        total[start:end, :end] += outer_sum(rows[:, start:end], rows[:, :end])
    return total


def _mirrored(lower: Tensor) -> Tensor:
    return lower.tril() + lower.tril(-1).mT


class LinearHessians:
    def __init__(self) -> None:
        self.sums: dict[nn.Module, tuple[Tensor, int]] = {}
        self.last: tuple[Tensor, int, Tensor] | None = None

    def _lower_triangle(self, x: Tensor) -> Tensor:
        # Query, key and value, or gate and up, read the same tensor one after another.
        if self.last is None or self.last[0] is not x or self.last[1] != x._version:
            zeros = x.new_zeros(x.shape[-1], x.shape[-1], dtype=torch.float32)
            self.last = x, x._version, _add_lower_triangle(zeros, as_rows(x))
        return self.last[2]

    def add(self, layer: nn.Module, args: tuple[Tensor]) -> None:
        (x,), (total, count) = args, self.sums.get(layer, (None, 0))
        product = self._lower_triangle(x)
        self.sums[layer] = product.clone() if total is None else total.add_(product), count + x.numel() // x.shape[-1]

    def take(self, layer: nn.Module) -> Tensor | None:
        total, count = self.sums.pop(layer, (None, 0))
        self.last = None
        return _mirrored(total) / count if total is not None and count else None


class Drift:
    """A layer's inputs x in a partly quantized model, beside the inputs that it has in the original."""

    def __init__(self) -> None:
        self.sums: list[Tensor] = []
        self.tokens = 0

    def add(self, x: Tensor, original: Tensor) -> None:
        rows = as_rows(x)
        self.sums = self.sums or [rows.new_zeros(x.shape[-1], x.shape[-1], dtype=torch.float32) for _ in range(2)]
        _add_lower_triangle(self.sums[0], rows)
        self.sums[1] += outer_sum(rows, original.reshape(rows.shape).to(rows.dtype) - rows)
        self.tokens += len(rows)

    def take(self) -> tuple[Tensor | None, Tensor | None]:
        """The Hessian, and the C for which (W + W C) x comes nearest to the original's outputs, if there is one."""
        if not self.tokens:
            return None, None
        hessian, drift = _mirrored(self.sums[0]) / self.tokens, self.sums[1] / self.tokens
        # Each input is damped by its own size, since a few may be thousands of times the others.
        damped, sizes = hessian.clone(), hessian.diagonal()
        damped.diagonal().add_(sizes + sizes.median(), alpha=_DRIFT_DAMPING)
        factor, failed = torch.linalg.cholesky_ex(damped)
        correction = torch.cholesky_solve(drift, factor).T / (1 + _DRIFT_TOKENS * len(hessian) / self.tokens)
        return hessian, None if failed or not correction.isfinite().all() else correction


class ExpertHessians:
    """Each expert's, over its own tokens. A token counts by its squared gate weight, as its error does."""

    def __init__(self, module: Any) -> None:
        self.activation: Any = activation_of(module) if is_experts(module) else None
        self.sums: list[Tensor] = []
        self.tokens = [0] * len(dense_stack(module, stack_names(module)[0]))
        self.stacks = len(stack_names(module))

    def add(self, module: Any, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]) -> None:
        x, ids, gates = routed_inputs(module, *args, *kwargs.values())
        (up, down), bias = (dense_stack(module, name) for name in stack_names(module)), biases(module)[0]
        self.sums = self.sums or [x.new_zeros(len(up), s.shape[2], s.shape[2], dtype=torch.float32) for s in (up, down)]
        for expert in range(len(up)):
            token, slot = (ids == expert).nonzero(as_tuple=True)
            rows, weights = x.reshape(-1, x.shape[-1])[token], gates[token, slot, None].float()
            hidden = self.activation(nn.functional.linear(rows, up[expert], None if bias is None else bias[expert]))
            for total, inputs in zip(self.sums, (rows, hidden), strict=True):
                _add_lower_triangle(total[expert], inputs * weights)
            self.tokens[expert] += len(token)

    def take(self) -> tuple[list[list[Tensor | None]], str | None]:
        """For up and for down, a Hessian per expert, each up to a factor; and what the user should know of them.

        All experts read one input, so up's prior is their pooled Hessian. Each has hidden features of its own, so
        down's is the identity.
        """
        if not self.sums or not sum(self.tokens):
            return [
                [None] * len(self.tokens)
            ] * self.stacks, "no calibration token reached it; quantized without a Hessian"
        up, down = self.sums
        priors = _mirrored(up.sum(0)), torch.eye(down.shape[1], device=down.device) * down.sum(0).diagonal().mean()
        for sums, prior in zip(self.sums, priors, strict=True):
            for total in sums:
                total.copy_(_mirrored(total)).add_(prior, alpha=_PRIOR_TOKENS * len(prior) / sum(self.tokens))
        few = sum(count < _PRIOR_TOKENS * up.shape[1] for count in self.tokens)
        note = "some experts got few calibration tokens or none, and rely on the others'" if few else None
        self.sums = []
        return [list(up), list(down)], note
