"""Puts packed layers into a model, in place of its dense ones."""

import copy
from collections.abc import Mapping
from typing import Any

from torch import nn
from transformers import PreTrainedConfig

from ..formats import QuantizedWeight, WeightFormat
from ..layers import PackedModule, QuantizedEmbedding, TiedHead, attribute, linear_for
from .experts import dense_stack, packed_experts, stack_names
from .structure import dense_weight, is_linear, multiplier_of


def owner_of(modules: Mapping[str, Any], name: str) -> tuple[str, str]:
    """The module that holds the layer `name`, and which of its parts that is."""
    if is_linear(modules.get(name)) or isinstance(modules.get(name), nn.Embedding):
        return name, ""
    parent, _, stack = name.rpartition(".")
    if stack in stack_names(modules.get(parent)):
        return parent, stack
    raise ValueError(f"{name} is not a linear layer or an embedding of this model, nor a stack of its experts")


def state_of(model: Any, packed: Mapping[str, QuantizedWeight]) -> dict[str, Any]:
    """The entries that these layers have in a state dict, but for their biases."""
    modules, state = dict(model.named_modules()), dict[str, Any]()
    for name, weight in packed.items():
        owner, part = owner_of(modules, name)
        tensors = weight.tensors | weight.format.constants()
        state |= {f"{owner}.{attribute(part, key)}": tensor for key, tensor in tensors.items()}
        if isinstance(modules[owner], nn.Embedding):
            state[f"{owner}.multiplier"] = multiplier_of(modules[owner])
    return state


def _packed_like(module: Any, weight: QuantizedWeight) -> nn.Module:
    if not isinstance(module, nn.Embedding):
        return linear_for(weight.format, weight.tensors, module.bias)
    multiplier = multiplier_of(module).to(module.weight.dtype)
    return QuantizedEmbedding(weight.format, weight.tensors, multiplier, module.padding_idx)


def swap_in(model: Any, packed: Mapping[str, QuantizedWeight], tied_head: bool = False) -> None:
    """With `tied_head`, the model's head, if it has one, becomes the product with its packed embeddings."""
    modules, stacks = dict(model.named_modules()), dict[str, dict[str, QuantizedWeight]]()
    head = model.get_output_embeddings()
    for name, weight in packed.items():
        owner, part = owner_of(modules, name)
        dense = dense_stack(modules[owner], part) if part else dense_weight(modules[owner])
        if dense.shape[-2:] != weight.format.shape:
            shapes = f"{list(dense.shape[-2:])} in this model, but is stored as {list(weight.format.shape)}"
            raise ValueError(f"{name} has shape {shapes}")
        if part:
            stacks.setdefault(owner, {})[part] = weight
            continue
        if modules[owner] is head or modules[owner] is model.get_input_embeddings():
            set_tied(model, False)
        model.set_submodule(name, _packed_like(modules[owner], weight))
    if tied_head and head is not None:
        if not isinstance(table := model.get_input_embeddings(), QuantizedEmbedding) or not is_linear(head):
            raise ValueError("tied_head needs packed embeddings and a linear head, which this model does not have")
        name = next(name for name, module in modules.items() if module is head)
        model.set_submodule(name, TiedHead(table, head.bias))
    for owner, parts in stacks.items():
        if len(parts) != len(stack_names(modules[owner])):
            raise ValueError(f"{owner} must have all its stacks packed, got only {' and '.join(parts)}")
        model.set_submodule(owner, packed_experts(modules[owner], parts))


def own_config(model: Any) -> None:
    """Gives the model a copy of its config, which other models may share, before that is changed."""
    copies: dict[int, Any] = {}
    copy.deepcopy(model.config, copies)
    for module in model.modules():
        for key, value in list(vars(module).items()):
            if isinstance(value, PreTrainedConfig) and id(value) in copies:
                setattr(module, key, copies[id(value)])


def set_tied(model: Any, tied: bool) -> None:
    """What transformers is told of the head and the embeddings. It can tie only dense ones."""
    model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = tied
    model.all_tied_weights_keys = model.get_expanded_tied_weights_keys(all_submodels=True)


def swap_in_empty(model: Any, formats: Mapping[str, WeightFormat], tied_head: bool = False) -> None:
    modules, packed = dict(model.named_modules()), {}
    for name, format in formats.items():
        owner, part = owner_of(modules, name)
        if part and not format.stacks:
            raise ValueError(f"{name} is a stack of experts, which format {format.name!r} cannot hold")
        tensors = format.stored_stack(len(dense_stack(modules[owner], part))) if part else format.stored()
        packed[name] = QuantizedWeight(format, tensors, 0.0)
    swap_in(model, packed, tied_head)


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
