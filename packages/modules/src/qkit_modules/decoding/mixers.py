"""What a block may have in place of plain `Attention`."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from . import ops, storage
from .parts import Attention, Cache, DeltaRule, Latent
from .projection import Projection


class NormedAcross(NamedTuple):
    """Attention after an RMS norm over all of q's heads together, and one over all of k's, as in OLMo."""

    attention: Attention
    q_norm: Tensor
    k_norm: Tensor
    eps: float

    def normed(self, qkv: Tensor) -> Tensor:
        q, k, v = qkv.split([len(self.q_norm), len(self.k_norm), len(self.k_norm)], -1)
        return torch.cat([ops.norm(q, self.q_norm, self.eps), ops.norm(k, self.k_norm, self.eps), v], -1)

    def __call__(self, qkv: Tensor, states: Tensor, cache: Cache) -> Tensor:
        return ops.attend(self.normed(qkv), self.attention, states, cache)


class LatentAttention(NamedTuple):
    """The cache holds one short vector a token. So its matrices to keys and values move to the queries and results.

    Attributes:
        q_norm, q_up: What makes q from the first features of the input, unless those are q already.
        keys, values: [heads, width, rank] and [heads, rank, width], dense.
    """

    latent: Latent
    q_norm: Tensor | None
    q_up: Projection | None
    keys: Tensor
    values: Tensor

    def __call__(self, x: Tensor, states: Tensor, cache: Cache) -> Tensor:
        (q, kv), (heads, width, _) = x.tensor_split([-states.shape[-1]], -1), self.keys.shape
        if self.q_up:
            q = self.q_up.after_norm(q.contiguous(), None, 1.0, self.q_norm, self.latent.eps)[0]
        q = q.unflatten(2, (heads, -1))
        absorbed = torch.bmm(q.flatten(0, 1)[..., :width].transpose(0, 1), self.keys).unflatten(1, x.shape[:2])
        means = ops.attend_latent(absorbed, q, kv, self.latent, states, cache)
        return torch.bmm(means.flatten(1, 2), self.values).transpose(0, 1).reshape(*x.shape[:2], -1)


class DeltaNet(NamedTuple):
    """It reads the block's normed input. `narrow` is a dense weight, since no packed kernel suits so few outputs."""

    rule: DeltaRule
    wide: Projection
    narrow: Tensor

    def __call__(self, x: Tensor, states: Tensor, cache: Cache) -> Tensor:
        return ops.delta_rule(self.wide(x), F.linear(x, self.narrow), self.rule, states, cache)


Mixer = Attention | NormedAcross | LatentAttention | DeltaNet


def attention_of(mixer: Mixer) -> Attention | None:
    """If it has keys and values."""
    return mixer.attention if isinstance(mixer, NormedAcross) else mixer if isinstance(mixer, Attention) else None


def states_for(
    mixer: Mixer, sequences: int, capacity: int, dtype: torch.dtype, is_shared: bool
) -> tuple[tuple[int, ...], torch.dtype]:
    """The shape and dtype of its entry in `Cache.states`. Keys that later blocks read are all kept."""
    if isinstance(mixer, DeltaNet):
        size = math.prod(mixer.rule.matrices) + mixer.rule.taps[:, 1:].numel()
        return (sequences, size), torch.promote_types(dtype, torch.float32)
    if isinstance(mixer, LatentAttention):
        return (sequences, capacity, len(mixer.latent.norm) + mixer.latent.rotated), dtype
    attention = mixer.attention if isinstance(mixer, NormedAcross) else mixer
    places = capacity if is_shared else min(capacity, attention.window - 1 + storage.SPARE)
    return storage.layout(attention, sequences, places, dtype)
