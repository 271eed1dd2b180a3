"""Mixture-of-experts layers."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Self

import torch
from qkit_routing import GatherIndx, RoutingData, ScatterIndx, combine, routing, routing_from_topk, select_experts
from torch import Tensor, nn

from ..formats import Gate, QuantizedWeight, Rows, WeightFormat, format_named
from ..formats.dense import DenseFormat
from .packed import PackedModule, attribute, autocast

Activation = Callable[[Tensor], Tensor]


class LowRank(NamedTuple):
    """What an adapter adds to one part: for each expert, `up` [out, rank] times `down` [rank, in]."""

    part: str
    down: Tensor
    up: Tensor


def _dense_product(x: Tensor, stack: Tensor, rows: Rows) -> Tensor:
    return DenseFormat(*stack.shape[1:]).grouped_matmul(x, {"weight": stack.to(x.dtype).contiguous()}, None, rows)


class Experts(PackedModule):
    """Stacked two-layer experts: `down(activation(up(x)))`. Its `forward` is that of transformers' experts.

    Args:
        up, down: Packed stacks, from a format's `quantize_stack`; or from its `stored_stack`, for an empty layer.
        activation: A `Gate`, which a kernel may fuse, or any function from up's outputs to down's inputs.
        up_bias, down_bias: [experts, out_features], or None.
    """

    # Whether the dense stacks that these stand for are [experts, in, out], and whether their module says so.
    was_transposed = is_transposed = False
    added: Sequence[LowRank] = ()

    def __init__(
        self,
        up: QuantizedWeight,
        down: QuantizedWeight,
        activation: Activation = Gate(),  # noqa: B008 (it is frozen)
        up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
    ) -> None:
        super().__init__()
        (wide, self.hidden_size), (out_features, narrow) = up.format.shape, down.format.shape
        if out_features != self.hidden_size or wide not in (
            (2 * narrow,) if isinstance(activation, Gate) else (narrow, 2 * narrow)
        ):
            shapes = f"{list(up.format.shape)} and {list(down.format.shape)}"
            raise ValueError(f"up and down must be [2I, H] and [H, I], or [I, H] and [H, I] with no gate, got {shapes}")
        self.num_experts, self.activation = len(up.tensors["weight"]), activation
        self.up_name = "up_proj" if wide == narrow else "gate_up_proj"
        self._hold(self.up_name, up.format, up.tensors, up_bias, self.num_experts)
        self._hold("down_proj", down.format, down.tensors, down_bias, self.num_experts)

    @classmethod
    def from_weights(
        cls,
        up: Tensor,
        down: Tensor,
        format: str | None = None,
        bits: float | None = None,
        *,
        effort: str = "fast",
        activation: Activation = Gate(),  # noqa: B008
        up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
    ) -> Self:
        """Quantizes up [experts, 2I, H] and down [experts, H, I] without calibration; with no format, not at all."""
        kind: type[WeightFormat] = DenseFormat if format is None else format_named(format)
        if not kind.stacks:
            raise ValueError(f"format must be one that can hold experts, got {format!r}")
        if up.dim() != 3 or down.dim() != 3 or not len(up) == len(down) > 0:
            raise ValueError(f"up and down must be stacks of as many matrices, got {[*up.shape]} and {[*down.shape]}")

        def packed(stack: Tensor) -> QuantizedWeight:
            format = kind.plan((stack.shape[1], stack.shape[2]), kind.usual_bits if bits is None else bits, effort)
            if stack.is_meta:
                return QuantizedWeight(format, format.stored_stack(len(stack)), 0.0)
            return format.quantize_stack(stack.detach(), [None] * len(stack))

        return cls(packed(up), packed(down), activation, up_bias, down_bias)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """x [tokens, H], and each token's experts and weights [tokens, k]. An id out of range is dropped."""
        return self.routed(hidden_states, *routing_from_topk(top_k_weights, top_k_index, self.num_experts))

    def routed(self, x: Tensor, data: RoutingData, gather: GatherIndx, scatter: ScatterIndx) -> Tensor:
        """The same, from the results of qkit-routing."""
        assert data.expt_hist is not None
        rows = Rows(data.expt_hist, gather.src_indx, data.n_expts_act)
        return combine(self._products(autocast(x), rows), data, scatter)

    @contextlib.contextmanager
    def adding(self, terms: Sequence[LowRank]) -> Iterator[None]:
        before, self.added = self.added, (*self.added, *terms)
        try:
            yield
        finally:
            self.added = before

    def _adapted(self, part: str, x: Tensor, rows: Rows) -> Tensor:
        y = self.parts[part].format.grouped_matmul(x, self.tensors(part), self._bias(part), rows)
        for _, down, up in (term for term in self.added if term.part == part):
            y = y + _dense_product(_dense_product(x, down, rows), up, Rows(rows.counts))
        return y

    def _products(self, x: Tensor, rows: Rows) -> Tensor:
        """Each row through its expert."""
        if self.added:
            return self._adapted("down_proj", self.activation(self._adapted(self.up_name, x, rows)), Rows(rows.counts))
        up, down = self.parts.values()
        operands = x, self.tensors(self.up_name), self._bias(self.up_name), rows
        last = self.tensors("down_proj"), self._bias("down_proj"), Rows(rows.counts)
        if isinstance(self.activation, Gate):
            if not torch.is_grad_enabled() and (fused := down.format.after_gate(*last, self.activation)):
                return fused(up.format.grouped_matmul(*operands))
            hidden = up.format.gated_matmul(*operands, self.activation)
        else:
            hidden = self.activation(up.format.grouped_matmul(*operands))
        return down.format.grouped_matmul(hidden, *last)

    def _bias(self, part: str) -> Tensor | None:
        return getattr(self, attribute(part, "bias"))

    def dequantize(self) -> Sequence[Tensor]:
        """The dense float32 stacks, up and down."""
        return [part.format.dequantize(self.tensors(name)) for name, part in self.parts.items()]

    def extra_repr(self) -> str:
        shapes = ", ".join(f"{name}={list(part.format.shape)}" for name, part in self.parts.items())
        return f"num_experts={self.num_experts}, {shapes}"


class MoE(nn.Module):
    """A router, the experts that it picks for each token, and optionally one that every token passes.

    Args:
        router: From x to a logit for each expert, such as an nn.Linear.
        top_k: How many experts a token takes.
        shared: Its output on x is added.
        scoring, n_group, topk_group, renormalize, scale: As for `qkit_routing.select_experts`. The defaults are the
            softmax over the chosen logits, as in Mixtral and gpt-oss.
        correction: [experts], added to the scores for choosing but not for weighing, as in DeepSeek-V3.
    """

    correction: Tensor | None

    def __init__(
        self,
        router: nn.Module,
        experts: Experts,
        top_k: int,
        *,
        shared: nn.Module | None = None,
        scoring: str = "softmax",
        correction: Tensor | None = None,
        n_group: int = 1,
        topk_group: int = 1,
        renormalize: bool = True,
        scale: float = 1.0,
    ) -> None:
        super().__init__()
        self.router, self.experts, self.shared, self.top_k = router, experts, shared, top_k
        self.register_buffer("correction", correction)
        self.scoring, self.n_group, self.topk_group = scoring, n_group, topk_group
        self.renormalize, self.scale = renormalize, scale
        self._select(torch.zeros(0, experts.num_experts, device="cpu"), None)  # refuses bad settings now

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """The correction keeps its dtype. It is large beside the scores, so rounding it would pick other experts."""
        before = self.correction
        super()._apply(fn, recurse)
        if before is not None and self.correction is not None and self.correction.itemsize < before.itemsize:
            self.correction = before.to(self.correction.device)
        return self

    def _select(self, logits: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        return select_experts(
            logits,
            self.top_k,
            scoring=self.scoring,
            bias=bias,
            n_group=self.n_group,
            topk_group=self.topk_group,
            renormalize=self.renormalize,
            scale=self.scale,
        )

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[-1:] != (self.experts.hidden_size,):
            raise ValueError(f"x must have shape [..., {self.experts.hidden_size}], got {list(x.shape)}")
        tokens = x.reshape(-1, x.shape[-1])
        logits = self.router(tokens)
        if logits.shape[-1] != self.experts.num_experts:
            raise ValueError(f"router must give {self.experts.num_experts} logits, got shape {list(logits.shape)}")
        if self.scoring == "softmax" and self.correction is None and self.n_group == self.scale == 1:  # one launch
            y = self.experts.routed(tokens, *routing(logits, self.top_k, sm_first=not self.renormalize))
        else:
            weights, ids = self._select(logits, self.correction)
            y = self.experts(tokens, ids, weights)
        return y.view(x.shape) if self.shared is None else y.view(x.shape) + self.shared(x)
