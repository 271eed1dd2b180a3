"""Prepares a model's blocks for a packed cache, by measuring what their keys and queries are usually like.

Most of a key is the same for every token, and rounding would waste its bits on that. It also hardly depends on the
text, so random tokens show it, and nothing has to be stored with the model.
"""

import dataclasses
import functools
from typing import Any

import torch
from torch import Tensor

from . import ops, reference
from .mixers import NormedAcross, attention_of
from .parts import Attention, Cache
from .transformer import Transformer

CACHE_BITS = 16, 8, 4
_TOKENS = 128
_FLOOR = 0.01  # the share of a head's mean that each feature's energy gains, in case these tokens left it idle


def _energy(x: Tensor, attention: Attention) -> Tensor:
    """[kv_heads, width], from [kv_heads, ..., width]. Two features that turn into each other get the same."""
    energy, half = x.square().flatten(1, -2).mean(1), attention.turning // 2
    quarter_turn = torch.cat([energy.new_zeros(half), energy.new_ones(half)])
    energy = energy + reference.turned(energy, quarter_turn, attention.paired).abs()
    return energy + _FLOOR * energy.mean(1, keepdim=True) + 1e-20


def _balance(attention: Attention, keys: Tensor, query_energy: Tensor) -> Tensor:
    """The spread gives each feature's error the same weight in the scores."""
    first, usual = keys[:, 0], keys[:, 1:].mean(1)
    spread = (_energy(keys[:, 1:] - usual[:, None], attention) / query_energy) ** 0.25
    return torch.stack([spread.nan_to_num(1, 1).clamp(min=1e-6), *(k.nan_to_num(0, 0, 0) for k in (usual, first))])


@torch.no_grad()
def with_packed_cache(model: Transformer, bits: int, vocabulary: int, opening: int | None, reach: int) -> Transformer:
    """The same model, with `bits` for the keys and values of each block that has them.

    Args:
        opening: The token that texts start with, if any.
        reach: Over how many positions the keys' mean is taken.
    """
    blocks, energies = model.blocks, dict[int, Tensor]()
    attentions = {number: found for number, block in enumerate(blocks) if (found := attention_of(block.attention))}
    sources = {number: number if each.shares is None else each.shares for number, each in attentions.items()}

    def watch(number: int, qkv: Tensor, states: Tensor, cache: Cache) -> Tensor:
        mixer, attention = blocks[number].attention, attentions[number]
        qkv = mixer.normed(qkv) if isinstance(mixer, NormedAcross) else qkv
        q = reference.queries(qkv.float(), attention)[0, :, 1:].unflatten(0, (attention.kv_heads, -1))
        energies[sources[number]] = energies.get(sources[number], 0) + _energy(q, attention)
        return ops.attend(qkv, attention, states, cache)

    def replaced(mixers: dict[int, Any]) -> Transformer:
        new = [block._replace(attention=mixers.get(number, block.attention)) for number, block in enumerate(blocks)]
        return dataclasses.replace(model, blocks=new)

    tokens = torch.randint(vocabulary, (1, _TOKENS), generator=torch.Generator().manual_seed(0), device="cpu")
    tokens[0, 0] = tokens[0, 0] if opening is None else opening
    stride = max(reach // _TOKENS, 1)
    cache = model.new_cache(1, _TOKENS)._replace(angles=model.angles(stride * _TOKENS)[::stride].contiguous())
    replaced({number: functools.partial(watch, number) for number in attentions})(tokens.to(model.norm.device), cache)
    balances = {n: _balance(attentions[n], cache.states[n][0, 0].float(), energy) for n, energy in energies.items()}

    def packed(number: int) -> Any:
        mixer, attention = blocks[number].attention, attentions[number]
        attention = attention._replace(bits=bits, balance=balances[sources[number]])
        return mixer._replace(attention=attention) if isinstance(mixer, NormedAcross) else attention

    return replaced({number: packed(number) for number in attentions})
