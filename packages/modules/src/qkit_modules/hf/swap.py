"""Puts packed layers into a model, in place of its dense ones."""

import copy
from collections.abc import Mapping
from typing import Any

from transformers import PreTrainedConfig

from ..formats import QuantizedWeight, WeightFormat
from ..layers import PackedModule, attribute, linear_for
from .experts import dense_stack, is_experts, is_packable, packed_experts, stack_names
from .structure import dense_weight, is_linear


def owner_of(modules: Mapping[str, Any], name: str) -> tuple[str, str]:
    """The module that holds the layer `name`, and which of its parts that is."""
    if is_linear(modules.get(name)):
        return name, ""
    parent, _, stack = name.rpartition(".")
    if is_experts(module := modules.get(parent)) and is_packable(module) and stack in stack_names(module):
        return parent, stack
    raise ValueError(f"{name} is not a linear layer of this model, nor a stack of its experts")


def state_of(model: Any, packed: Mapping[str, QuantizedWeight]) -> dict[str, Any]:
    """The entries that these layers have in a state dict, but for their biases."""
    modules, state = dict(model.named_modules()), dict[str, Any]()
    for name, weight in packed.items():
        owner, part = owner_of(modules, name)
        tensors = weight.tensors | weight.format.constants()
        state |= {f"{owner}.{attribute(part, key)}": tensor for key, tensor in tensors.items()}
    return state


def swap_in(model: Any, packed: Mapping[str, QuantizedWeight]) -> None:
    modules, stacks = dict(model.named_modules()), dict[str, dict[str, QuantizedWeight]]()
    for name, weight in packed.items():
        owner, part = owner_of(modules, name)
        dense = dense_stack(modules[owner], part) if part else dense_weight(modules[owner])
        if dense.shape[-2:] != weight.format.shape:
            shapes = f"{list(dense.shape[-2:])} in this model, but is stored as {list(weight.format.shape)}"
            raise ValueError(f"{name} has shape {shapes}")
        if part:
            stacks.setdefault(owner, {})[part] = weight
            continue
        if modules[owner] is model.get_output_embeddings():
            untie(model.config)
            model.all_tied_weights_keys = model.get_expanded_tied_weights_keys(all_submodels=True)
        model.set_submodule(name, linear_for(weight.format, weight.tensors, modules[owner].bias))
    for owner, parts in stacks.items():
        if len(parts) != 2:
            raise ValueError(f"{owner} must have both its stacks packed, got only {next(iter(parts))}")
        model.set_submodule(owner, packed_experts(modules[owner], parts))


def own_config(model: Any) -> None:
    """Gives the model a copy of its config, which other models may share, before that is changed."""
    copies: dict[int, Any] = {}
    copy.deepcopy(model.config, copies)
    for module in model.modules():
        for key, value in list(vars(module).items()):
            if isinstance(value, PreTrainedConfig) and id(value) in copies:
                setattr(module, key, copies[id(value)])


def untie(config: Any) -> None:
    """A packed head has a weight of its own."""
    config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False


def swap_in_empty(model: Any, formats: Mapping[str, WeightFormat]) -> None:
    modules, packed = dict(model.named_modules()), {}
    for name, format in formats.items():
        owner, part = owner_of(modules, name)
        if part and not format.stacks:
            raise ValueError(f"{name} is a stack of experts, which format {format.name!r} cannot hold")
        tensors = format.stored_stack(len(modules[owner].down_proj)) if part else format.stored()
        packed[name] = QuantizedWeight(format, tensors, 0.0)
    swap_in(model, packed)


def packed_parts(model: Any) -> dict[str, tuple[PackedModule, str]]:
    """By each packed layer's name, its module and which part of that it is."""
    return {
        f"{name}.{part}" if part else name: (module, part)
        for name, module in model.named_modules()
        if isinstance(module, PackedModule)
        for part in module.parts
    }


def packed_formats(model: Any) -> dict[str, WeightFormat]:
    return {name: module.parts[part].format for name, (module, part) in packed_parts(model).items()}
