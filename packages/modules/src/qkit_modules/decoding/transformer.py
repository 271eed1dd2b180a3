"""The decoder. Each sum into the residual stream is left to the norm that follows it, which saves a launch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from . import ops
from .parts import Attention, Cache
from .projection import Projection


class GatedMLP(NamedTuple):
    gate_up: Projection
    down: Projection

    def after_norm(self, x: Tensor, residual: Tensor, alpha: float, norm: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        x, total = self.gate_up.after_norm(x, residual, alpha, norm, eps)
        return self.down.after_gate(x), total


class RoutedMLP(NamedTuple):
    layer: Callable[[Tensor], Tensor]

    def after_norm(self, x: Tensor, residual: Tensor, alpha: float, norm: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        x, total = ops.add_norm(x, residual, alpha, norm, eps)
        return self.layer(x), total


class Block(NamedTuple):
    attention_norm: Tensor
    qkv: Projection
    attention: Attention
    out: Projection
    mlp_norm: Tensor
    mlp: GatedMLP | RoutedMLP


@dataclass(frozen=True)
class Transformer:
    """
    Attributes:
        angles: Makes `Cache.angles` for a capacity.
        alpha: What attention's and the MLP's outputs are multiplied by as they join the residual stream.
        divisor: Of the logits.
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

    def new_cache(self, batch: int, capacity: int, scratch: bool = False) -> Cache:
        """A `scratch` cache serves one pass only, since all blocks write to the same places."""
        attention, angles = self.blocks[0].attention, self.angles(capacity)
        shape = 2, batch, attention.kv_heads, capacity, attention.width
        counters = (angles.new_zeros(count, dtype=torch.int32) for count in (batch, batch, batch * attention.kv_heads))
        states = [angles.new_empty(shape, dtype=self.dtype) for _ in range(1 if scratch else len(self.blocks))]
        slots = torch.arange(batch, dtype=torch.int32, device=angles.device)
        return Cache(states * len(self.blocks) if scratch else states, angles, slots, *counters)

    def __call__(self, tokens: Tensor, cache: Cache) -> Tensor:
        """Appends tokens [batch, count] to the cache, and returns the logits after the last."""
        x, residual = self.embed(tokens), None
        for block, states in zip(self.blocks, cache.states, strict=True):
            x, residual = block.qkv.after_norm(x, residual, self.alpha, block.attention_norm, self.eps)
            x = ops.attend(x, block.attention, states, cache)
            if block is self.blocks[-1]:  # from here on, nothing reads the earlier tokens
                x, residual = x[:, -1:].contiguous(), residual[:, -1:].contiguous()
            x, steps = block.out(x), (self.alpha, block.mlp_norm, self.eps)
            if isinstance(block.mlp, GatedMLP):  # in two calls, which frees a prompt's inputs before the second
                x, residual = block.mlp.gate_up.after_norm(x, residual, *steps)
                x = block.mlp.down.after_gate(x)
            else:
                x, residual = block.mlp.after_norm(x, residual, *steps)
        assert residual is not None
        cache.filled.add_(tokens.shape[1])
        logits = self.head.after_norm(x[:, 0], residual[:, 0], self.alpha, self.norm, self.eps)[0]
        return logits if self.divisor == 1 else logits / self.divisor
