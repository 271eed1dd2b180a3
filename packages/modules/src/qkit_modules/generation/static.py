"""Any other model's own forward pass, over a cache whose state is all in tensors, so a CUDA graph can replay it."""

import inspect
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.cache_utils import Cache, StaticCache, StaticLayer, StaticSlidingWindowLayer

from .. import _compat

CACHE_NAMES = "cache", "past_key_values"  # the argument, in later and earlier releases of transformers
FIXED_ROPES = "default", "linear", "llama3", "yarn", "proportional"  # whose tables do not depend on the length


def _cache_name(model: Any) -> str | None:
    """If the model also takes the other arguments that a step passes."""
    names = inspect.signature(model.forward).parameters.keys()
    needed = {"attention_mask", "position_ids", "logits_to_keep"}
    return next((name for name in CACHE_NAMES if name in names and needed <= names), None)


def _layers(model: Any) -> list[Any]:
    return StaticCache(config=model.config, max_cache_len=1).layers


def takes_static_cache(model: Any) -> bool:
    """transformers' own word for it, where every layer is plain attention."""
    return (
        _compat.runs_in_a_graph(model)
        and _cache_name(model) is not None
        and all(type(layer) in (StaticLayer, StaticSlidingWindowLayer) for layer in _layers(model))
    )


def context_length(config: Any) -> int:
    """The most tokens that the model takes, or a million if its config names no limit."""
    text = config.get_text_config(decoder=True)
    stated = (getattr(text, name, None) for name in ("max_position_embeddings", "max_seq_len", "max_target_positions"))
    return next((limit for limit in stated if isinstance(limit, int) and limit > 1), 1 << 20)


def steady_length(config: Any) -> float:
    """Up to how many tokens the rotary table stays the same.

    Past that, LongRoPE and dynamic scaling change it, and Phi then reads the whole text again. A graph does neither.
    """
    config = config.get_text_config(decoder=True)
    given = getattr(config, "rope_parameters", None) or {}
    lengths = [math.inf]
    for rope in [each for each in given.values() if isinstance(each, dict)] or [given]:  # it may vary by kind of block
        if (kind := rope.get("rope_type", rope.get("type", "default"))) not in FIXED_ROPES:
            holders = rope, vars(config)
            stated = [
                each.get(key)
                for each in holders
                for key in ("original_max_position_embeddings", "max_position_embeddings")
            ]
            lengths.append(min(filter(None, stated), default=0) if kind in ("longrope", "dynamic") else 0)
    return min(lengths)


class State(NamedTuple):
    cache: Cache
    mask: Tensor  # [batch, capacity]
    position: Tensor  # [batch, 1], of the next token; negative within the padding

    def reset(self, padding: Tensor) -> None:
        self.cache.reset()
        self.mask.copy_(torch.arange(self.mask.shape[1], device=padding.device) >= padding[:, None])
        self.position.copy_(-padding[:, None])


class StaticModel:
    """With the methods of `decoding.Transformer`."""

    def __init__(self, model: Any) -> None:
        self.model, self.cache_name = model, str(_cache_name(model))

    def new_cache(self, batch: int, capacity: int, scratch: bool = False) -> State:
        # A sliding layer counts in Python, which a graph would not repeat. The mask alone keeps its window.
        cache = Cache(layers=[StaticLayer(capacity) for _ in _layers(self.model)])
        mask = torch.empty(batch, capacity, dtype=torch.long, device=self.model.device)
        return State(cache, mask, mask.new_empty(batch, 1))

    def __call__(self, tokens: Tensor, state: State) -> Tensor:
        positions = (state.position + torch.arange(tokens.shape[1], device=tokens.device)).clamp(min=0)
        state.position.add_(tokens.shape[1])
        inputs = {"attention_mask": state.mask, "position_ids": positions, self.cache_name: state.cache}
        return self.model(tokens, **inputs, use_cache=True, logits_to_keep=1).logits[:, -1]
