"""The plain data that the steps of a block take."""

from typing import NamedTuple

from torch import Tensor

WIDEST_HEAD = 512  # that the kernels take
_NO_WINDOW = 1 << 30


class Attention(NamedTuple):
    """Causal attention with rotary positions. Its input has the heads of q, of k and of v side by side.

    Attributes:
        window: How many positions a token sees, its own included.
        sinks: [heads], logits that take a share of the softmax and add nothing.
        q_norm, k_norm, eps: The weights [width] of RMS norms on each head, before the rotation.
        rotated: How many of a head's first features are rotated; by default all.
        table: The column of `Cache.angles` at which their cosines start.
        paired: Feature 2i turns with 2i + 1. Otherwise feature i turns with i + rotated / 2.
        gated: Each query is followed by a gate as wide, whose sigmoid multiplies that head's result.
        norms_values: Values pass an RMS norm that has no weight.
        keys_as_values: The input has no v, and values are made from k.
        shares: The number of an earlier block whose keys and values it reads. The input then has only q.
        bits: Of the cache: 8 or 4 if it is packed, and 16 if it has the model's dtype.
        balance: For a packed cache, float32 [3, kv_heads, width]: the keys' spread, their usual value, and the usual
            value of a text's first key. That one draws much attention, and is unlike the others.
    """

    heads: int
    kv_heads: int
    width: int
    scale: float
    window: int = _NO_WINDOW
    sinks: Tensor | None = None
    q_norm: Tensor | None = None
    k_norm: Tensor | None = None
    eps: float = 0.0
    rotated: int | None = None
    table: int = 0
    paired: bool = False
    gated: bool = False
    norms_values: bool = False
    keys_as_values: bool = False
    shares: int | None = None
    bits: int = 16
    balance: Tensor | None = None

    @property
    def turning(self) -> int:
        return self.width if self.rotated is None else self.rotated

    @property
    def slides(self) -> bool:
        return self.window < _NO_WINDOW

    @property
    def places(self) -> tuple[int, int]:
        """At which head of the input the keys start, and the values."""
        keys = self.heads * (1 + self.gated)
        return keys, keys + (0 if self.keys_as_values else self.kv_heads)


class Latent(NamedTuple):
    """DeepSeek's attention, in which all heads read one vector a token, as their key and as their value.

    Attributes:
        norm, eps: The weight [rank] of that vector's RMS norm.
        rotated: How many features follow it in the cache, and end each query. Only they carry the position.
        paired: As for `Attention`.
    """

    norm: Tensor
    eps: float
    scale: float
    rotated: int
    paired: bool


class DeltaRule(NamedTuple):
    """Gated DeltaNet: each head keeps a matrix from keys to values, which every token fades and then corrects.

    Its wide input holds q, k and v, which pass a causal convolution and SiLU, and the gates of the result. Its narrow
    input holds the logit of each head's correction, and then of each head's step in time.

    Attributes:
        order: int32, the column of each feature in the wide input, and then of each in the narrow one.
        taps: [features of q, k and v, length], the convolution's weights.
        rates, step_bias: float32 [heads]. A matrix is multiplied by `exp(-rate * softplus(step + step_bias))`.
        norm, eps: The weight [value width] of an RMS norm on each head's result, before the gate's SiLU multiplies it.
    """

    order: Tensor
    taps: Tensor
    rates: Tensor
    step_bias: Tensor
    norm: Tensor
    eps: float
    key_heads: int
    key_width: int

    @property
    def matrices(self) -> tuple[int, int, int]:
        return len(self.rates), self.key_width, len(self.norm)


class Cache(NamedTuple):
    """All that changes from step to step. It changes in place and on the device, so that a CUDA graph can replay.

    Attributes:
        states: For each block, keys and values [2, sequences, kv_heads, places, ...], as `storage` lays them out. For
            `Latent` they are [sequences, capacity, rank + rotated]. For `DeltaRule` they are float32 [sequences, ...]:
            the matrices, and then the convolution's last inputs [length - 1, features]. What lies past `filled` is
            never read.
        angles: float32 [capacity, ...]. For each rotary table, a position's cosines and then its sines.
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
