"""Gives the layers of another tool's checkpoint the names, and the stacks of experts, that transformers has today."""

import math
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from .. import _compat
from ..formats import QuantizedWeight
from ..hf.experts import dense_stack, stack_names
from ..hf.stored import Stored
from ..hf.structure import dense_weight, is_linear
from .foreign.base import container_for


def _stacked(name: str, parts: list[QuantizedWeight], experts: int) -> QuantizedWeight:
    """For formats whose stack is its matrices one after another, as the sizes of its tensors show."""
    if (stack := container_for(type(parts[0].format)).stacked(name, parts, experts)) is not None:
        return stack
    if any(part.format != parts[0].format for part in parts) or not parts[0].format.stacks:
        raise ValueError(f"{name} must be stored in one format that can hold experts, got {parts[0].format}")
    split = parts[0].format.split("experts", len(parts))
    each = [split.prepared(part.tensors) for part in parts]
    format: Any = split.part
    if (count := len(parts) // experts) > 1:  # gates and ups
        format = (format.joined([format] * (count - 1)) or [None])[0]
    shared = [key for key in each[0] if key not in split.cuts]
    if format is None or not all(torch.equal(tensors[key], each[0][key]) for tensors in each for key in shared):
        raise ValueError(f"{name} is stored an expert at a time, in a way that cannot be stacked")
    joined = {key: torch.cat([tensors[key] for tensors in each]) for key in split.cuts}
    joined = {key: tensor.view(format.stored_stack(experts)[key].shape) for key, tensor in joined.items()}
    return replace(parts[0], format=format, tensors={**each[0], **joined}, error=math.nan)


def _fitted(model: Any, name: str, parts: list[QuantizedWeight]) -> QuantizedWeight:
    """The layer or the stack of experts with that name in the state dict, from its matrices."""
    owner, _, key = name.rpartition(".")
    module, container = model.get_submodule(owner), container_for(type(parts[0].format))
    if key not in stack_names(module):
        if len(parts) != 1 or not is_linear(module):
            raise ValueError(f"{name} must be stored as one packed linear layer, got {len(parts)} matrices")
        return container.fitted(owner, parts[0], (*dense_weight(module).shape,))
    experts, rows, columns = dense_stack(module, key).shape
    if len(parts) % experts:
        raise ValueError(f"{name} must have {experts} experts, got {len(parts)} matrices")
    return _stacked(
        name, [container.fitted(name, part, (rows * experts // len(parts), columns)) for part in parts], experts
    )


def under_model_names(model: Any, found: Mapping[str, QuantizedWeight]) -> dict[str, QuantizedWeight]:
    """Layers that the model is known to do without are left out."""
    # Each layer stands in as a column of its own number, so transformers' conversions show where its rows go.
    weights, model_names = list(found.values()), model.state_dict().keys()
    probes = {f"{name}.weight": torch.full((w.format.shape[0], 1), i) for i, (name, w) in enumerate(found.items())}
    stacks = {name: weight for name, weight in found.items() if name in model_names}
    probes = {key: probe for key, probe in probes.items() if key.removesuffix(".weight") not in stacks}
    stored, layers = Stored(model, probes), stacks
    for name, rows in stored.read(stored.shapes).items():
        parts = [weights[i] for i in rows.flatten().unique_consecutive().tolist()]
        if rows.shape[-1] != 1 or rows.numel() != sum(part.format.shape[0] for part in parts):
            raise ValueError(f"{name} must be made of whole packed matrices, but transformers cuts or turns them")
        layers[name.removesuffix(".weight")] = _fitted(model, name, parts)
    unused = dict.fromkeys(stored.unused)
    for _, name, keys in stored.unstacked():
        if absent := [key for key in keys if unused.pop(key, True)]:
            raise ValueError(f"{absent[0]} is missing, or is not packed as the other experts are")
        layers[name] = _fitted(model, name, [found[key.removesuffix(".weight")] for key in keys])
    others = [key for key in unused if not any(re.search(each, key) for each in _compat.spare_tensors(model))]
    return layers | {name: found[name] for name in (key.removesuffix(".weight") for key in others)}
