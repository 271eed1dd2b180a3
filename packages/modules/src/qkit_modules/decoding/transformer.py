"""The decoder. Each sum into the residual stream is left to the norm that follows it, which saves a launch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..gating import GELU, gate
from . import ops
from .mixers import Mixer, states_for
from .parts import Attention, Cache
from .projection import Projection


class GatedMLP(NamedTuple):
    """Its gate is SiLU, or with `gelu` GELU's approximation by tanh."""

    gate_up: Projection
    down: Projection
    gelu: bool = False

    def __call__(self, x: Tensor) -> Tensor:
        return self.finish(self.gate_up(x))

    def finish(self, x: Tensor) -> Tensor:
        return self.down(gate(x, GELU)) if self.gelu else self.down.after_gate(x)

    def after_norm(
        self, x: Tensor, residual: Tensor, alpha: float, norm: Tensor | None, eps: float
    ) -> tuple[Tensor, Tensor]:
        x, total = self.gate_up.after_norm(x, residual, alpha, norm, eps)
        return self.finish(x), total


class WithShared(NamedTuple):
    """Experts, and an MLP that every token passes. `gate` gives the logit of that one's weight."""

    experts: Callable[[Tensor], Tensor]
    shared: GatedMLP
    gate: nn.Module | None = None

    def __call__(self, x: Tensor) -> Tensor:
        if self.gate is None:
            return self.experts(x) + self.shared(x)
        return torch.addcmul(self.experts(x), self.gate(x).sigmoid(), self.shared(x))


class RoutedMLP(NamedTuple):
    layer: Callable[[Tensor], Tensor]

    def after_norm(
        self, x: Tensor, residual: Tensor, alpha: float, norm: Tensor | None, eps: float
    ) -> tuple[Tensor, Tensor]:
        x, total = ops.add_norm(x, residual, alpha, norm, eps)
        return self.layer(x), total


class Block(NamedTuple):
    """A norm is the weight of an RMS norm, or None for none.

    Attributes:
        qkv: None if `attention` reads the normed input itself.
        after_attention, after_mlp: Norms of those outputs, before they join the residual stream.
        tail: Takes the MLP's output, the stream and the block's part of `Transformer.extras`; gives the first two anew.
    """

    attention_norm: Tensor | None
    qkv: Projection | None
    attention: Mixer
    out: Projection
    mlp_norm: Tensor | None
    mlp: GatedMLP | RoutedMLP
    after_attention: Tensor | None = None
    after_mlp: Tensor | None = None
    tail: Callable[[Tensor, Tensor, Tensor | None], tuple[Tensor, Tensor]] | None = None


def kept_token(x: Tensor, last: Tensor | None) -> Tensor:
    return x[:, -1:].contiguous() if last is None else x.index_select(1, last)


@dataclass(frozen=True)
class Transformer:
    """
    Attributes:
        angles: Makes `Cache.angles` for a capacity.
        alpha: What attention's and the MLP's outputs are multiplied by as they join the residual stream.
        divisor: Of the logits.
        cap: The logits become `cap * tanh(logits / cap)`.
        extras: From the tokens and their embeddings, a further input [batch, tokens, blocks, ...] for each block.
    """

    embed: Callable[[Tensor], Tensor]
    angles: Callable[[int], Tensor]
    blocks: Sequence[Block]
    norm: Tensor
    head: Projection
    dtype: torch.dtype
    eps: float
    alpha: float = 1.0
    divisor: float = 1.0
    cap: float | None = None
    extras: Callable[[Tensor, Tensor], Tensor] | None = None

    def new_cache(self, batch: int, capacity: int, scratch: bool = False) -> Cache:
        """A `scratch` cache serves one pass only, since its blocks write to the same places where they can."""
        angles, states, spare = self.angles(capacity), list[Tensor](), dict[object, Tensor]()
        shared = [getattr(block.attention, "shares", None) for block in self.blocks]
        for number, (block, source) in enumerate(zip(self.blocks, shared, strict=True)):
            kind = shape, dtype = states_for(block.attention, batch, capacity, self.dtype, number in shared)
            key = kind if scratch and number not in shared else number
            if source is None and key not in spare:
                spare[key] = angles.new_empty(shape, dtype=dtype)
            states.append(spare[key] if source is None else states[source])
        kv_heads = max((each.shape[2] for each in states if each.dim() == 5), default=0)
        counters = (angles.new_zeros(count, dtype=torch.int32) for count in (batch, batch, batch * kv_heads))
        return Cache(states, angles, torch.arange(batch, dtype=torch.int32, device=angles.device), *counters)

    def __call__(self, tokens: Tensor, cache: Cache, last: Tensor | None = None) -> Tensor:
        """Appends tokens [batch, count] to the cache, and returns the logits after the last.

        With `last` [n], they are [batch * n, vocabulary], after each of those tokens.
        """
        x, residual = self.embed(tokens), None
        extras = self.extras(tokens, x) if self.extras else None
        for number, (block, states) in enumerate(zip(self.blocks, cache.states, strict=True)):
            first, mixer = block.qkv.after_norm if block.qkv else ops.add_norm, block.attention
            x, residual = first(x, residual, self.alpha, block.attention_norm, self.eps)
            x = ops.attend(x, mixer, states, cache) if isinstance(mixer, Attention) else mixer(x, states, cache)
            if block is self.blocks[-1]:  # from here on, nothing reads the earlier tokens
                x, residual = kept_token(x, last), kept_token(residual, last)
                extras = None if extras is None else kept_token(extras, last)
            x, steps = ops.norm(block.out(x), block.after_attention, self.eps), (self.alpha, block.mlp_norm, self.eps)
            if isinstance(block.mlp, GatedMLP):  # in two calls, which frees a prompt's inputs before the second
                x, residual = block.mlp.gate_up.after_norm(x, residual, *steps)
                x = block.mlp.finish(x)
            else:
                x, residual = block.mlp.after_norm(x, residual, *steps)
            x = ops.norm(x, block.after_mlp, self.eps)
            if block.tail:
                x, residual = block.tail(x, residual, None if extras is None else extras[:, :, number])
        assert residual is not None
        cache.filled.add_(tokens.shape[1])
        return self.scaled(
            self.head.after_norm(x.flatten(0, 1), residual.flatten(0, 1), self.alpha, self.norm, self.eps)[0]
        )

    def scaled(self, logits: Tensor) -> Tensor:
        logits = logits if self.divisor == 1 else logits / self.divisor
        return logits if self.cap is None else (logits / self.cap).tanh_().mul_(self.cap)
