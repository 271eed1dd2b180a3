"""The plain data that the steps of a block take."""

from typing import NamedTuple

from torch import Tensor


class Attention(NamedTuple):
    """Causal attention with rotary positions, which pair feature i with i + width / 2.

    Attributes:
        window: How many positions a token sees, its own included.
        sinks: [heads], logits that take a share of the softmax and add nothing.
        q_norm, k_norm, eps: The weights [width] of RMS norms on each head, before the rotation.
    """

    heads: int
    kv_heads: int
    width: int
    scale: float
    window: int = 1 << 30
    sinks: Tensor | None = None
    q_norm: Tensor | None = None
    k_norm: Tensor | None = None
    eps: float = 0.0


class Cache(NamedTuple):
    """All that changes from step to step. It changes in place and on the device, so that a CUDA graph can replay.

    Attributes:
        states: For each block, keys and values [2, sequences, kv_heads, capacity, width].
        angles: float32 [capacity, width], each position's cosines and then its sines.
        slots: int32 [batch], which of the sequences each row goes on with. No two rows may share one.
        filled: int32 [batch], how many places of its sequence are taken.
        padding: int32 [batch], how many of them come before its first token.
        arrivals: int32 [batch * kv_heads], zero between launches.
    """

    states: list[Tensor]
    angles: Tensor
    slots: Tensor
    filled: Tensor
    padding: Tensor
    arrivals: Tensor

    def reset(self, padding: Tensor) -> None:
        self.filled.zero_()
        self.padding.copy_(padding)
