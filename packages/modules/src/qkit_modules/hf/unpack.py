"""Gives a quantized model dense layers again."""

import re
from collections.abc import Collection, Mapping
from typing import Any

import torch
from accelerate import init_empty_weights
from accelerate.utils import align_module_device
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from .. import _compat
from ..layers import PackedModule, QuantizedEmbedding, TiedHead, attribute
from ..layers.stacks import DecodedOnUse
from .experts import as_parameter, parameter_name
from .swap import own_config, set_tied


def _empty_twins(model: Any) -> dict[str, nn.Module]:
    """The modules that the architecture builds, with empty parameters. A checkpoint must hold what they expect."""
    with init_empty_weights(include_buffers=False):
        return dict(type(model)(model.config).named_modules())


def _fill(twin: Any, part: str, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, trains: bool) -> None:
    weight = as_parameter(twin, part, weight) if part else weight.mT if isinstance(twin, Conv1D) else weight
    for key, tensor in {"weight": weight, "bias": bias}.items():
        if tensor is not None:
            setattr(
                twin,
                attribute(parameter_name(part), key),
                nn.Parameter(tensor.detach().to(dtype).contiguous(), trains or tensor.requires_grad),
            )


def restore_layers(model: Any, layers: Mapping[str, nn.Linear]) -> None:
    """Gives merged layers, each of which is an nn.Linear, the class that the architecture has there."""
    twins = _empty_twins(model)
    for name, layer in layers.items():
        _fill(twins[name], "", layer.weight, layer.bias, layer.weight.dtype, trains=False)
        model.set_submodule(name, twins[name].train(layer.training))


def _cast(model: Any, dtype: torch.dtype) -> None:
    """As if it had been loaded so. `to` would also round rotary frequencies, and what must stay in float32."""
    wide = _compat.float32_patterns(model, dtype)
    for name, tensor in model.state_dict(keep_vars=True).items():
        if tensor.is_floating_point():
            tensor.data = tensor.to(torch.float32 if any(re.search(pattern, name) for pattern in wide) else dtype)


@torch.no_grad()
def decode_modules(model: Any, wanted: Collection[nn.Module], dtype: torch.dtype, trains: bool) -> None:
    """A tied head and its table are decoded together, and stay tied.

    A module that was offloaded is kept in the CPU's memory, and runs where it did.
    """
    own_config(model)
    names = {module: name for name, module in model.named_modules() if isinstance(module, PackedModule)}
    heads = [head for head in names if isinstance(head, TiedHead) and (head in wanted or head.table in wanted)]
    twins, pairs = _empty_twins(model), [each for head in heads for each in (head.table, head)]
    for module in [*(module for module in names if module in wanted and module not in pairs), *pairs]:
        twin: Any = twins[names[module]]
        with align_module_device(module):
            for part, (format, _) in module.parts.items():
                weight, bias = format.dequantize(module.tensors(part)), getattr(module, attribute(part, "bias"))
                for term in getattr(module, "added", ()):
                    weight = weight.baddbmm(term.up.float(), term.down.float()) if term.part == part else weight
                _fill(twin, part, weight, bias, dtype, trains)
            twin._modules.update(module._modules)
            if isinstance(module, DecodedOnUse):  # which keeps the other parameters that it had
                twin._parameters.update({key: p for key, p in module._parameters.items() if key in twin._parameters})
            if isinstance(module, TiedHead):
                twin.weight, twin.bias = twins[names[module.table]].weight, module.bias
            elif isinstance(module, QuantizedEmbedding):
                twin.to(twin.weight.device)
                _compat.copy_forward_hooks(module, twin)  # gradient checkpointing has one there
        _compat.copy_device_hook(module, twin)
        model.set_submodule(names[module], twin.train(module.training))
    if heads:
        set_tied(model, True)


def decode_layers(model: Any, dtype: torch.dtype) -> None:
    """All of them. The decoded layers train."""
    needs_cast = dtype != model.dtype
    decode_modules(model, set(model.modules()), dtype, trains=True)
    if needs_cast:
        _cast(model, dtype)
