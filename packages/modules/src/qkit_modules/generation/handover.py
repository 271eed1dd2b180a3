"""A prompt with pictures or sounds goes through the model's own forward pass, and the fused blocks go on from there."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from ..decoding import Attention, Transformer, reference, storage
from ..decoding.mixers import DeltaNet, LatentAttention, NormedAcross
from ..decoding.parts import Cache
from .static import CACHE_NAMES


def _first(held: Any) -> Tensor:
    return held[0] if isinstance(held, dict) else held


def _moved(keys: Tensor, attention: Attention, angles: Tensor, lag: Tensor) -> Tensor:
    """As if each row's keys had been `lag` positions later."""
    cos, sin = angles[lag.abs(), None, None].narrow(-1, attention.table, attention.turning).tensor_split(2, -1)
    scale = cos.hypot(sin)  # the keys have it already
    return reference.turned(
        keys, torch.cat([cos / scale, sin * lag.sign().view(-1, 1, 1, 1) / scale], -1), attention.paired
    )


def _take_states(engine: Transformer, theirs: Any, cache: Cache, length: int, lag: Tensor) -> None:
    for block, layer, states in zip(engine.blocks, theirs.layers, cache.states, strict=False):
        mixer = block.attention.attention if isinstance(block.attention, NormedAcross) else block.attention
        if isinstance(mixer, DeltaNet):
            past = _first(layer.conv_states)[..., 1 - mixer.rule.taps.shape[1] :].mT
            states.copy_(torch.cat([_first(layer.recurrent_states).flatten(1), past.flatten(1)], 1))
        elif isinstance(mixer, LatentAttention):
            ends = layer.values.unflatten(-1, (2, -1)).mT.flatten(-2) if mixer.latent.paired else layer.values
            states[:, :length] = torch.cat([layer.keys, ends], -1)[:, 0]
        elif mixer.shares is None:
            # A picture may take fewer positions than places. Only distances count, so the keys move up by that lag.
            kept = min(layer.keys.shape[2], states.shape[3])  # a sliding layer has only the last
            assert kept >= min(length, mixer.window - 1)
            keys, values = (each[:, :, each.shape[2] - kept :] for each in (layer.keys, layer.values))
            storage.write(states, mixer, length - kept, cache.padding, _moved(keys, mixer, cache.angles, lag), values)
    cache.filled.fill_(length)


def read_prompt(model: Any, engine: Transformer, tokens: Tensor, inputs: Mapping[str, Any], cache: Cache) -> Tensor:
    """Fills a cache that has just been reset, and returns the logits after the prompt."""
    (batch, length), positions = tokens.shape, list[Tensor]()

    def note(_: Any, args: Any, kwargs: Any) -> None:
        positions.append(kwargs["position_ids"] if "position_ids" in kwargs else args[1])

    plain = copy.copy(model)  # what a call leaves unset is taken from the model's own settings
    plain.generation_config = GenerationConfig(max_new_tokens=1, return_dict_in_generate=True, output_logits=True)
    with model.get_decoder().rotary_emb.register_forward_pre_hook(note, with_kwargs=True):
        output = plain.generate(tokens, **{name: value for name, value in inputs.items() if value is not None})
    following = positions[0].expand(*[-1] * (positions[0].dim() - 2), batch, -1).movedim(-2, 0).flatten(1).amax(1) + 1
    theirs = next(output[name] for name in CACHE_NAMES if name in output.keys())  # noqa: SIM118
    _take_states(engine, theirs, cache, length, length - cache.padding - following)
    return output.logits[0]
