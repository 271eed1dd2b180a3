"""Gives a quantized model dense layers again, and keeps its config true."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ..checkpoints.writing import METHOD, describe, formats_in
from .swap import packed_parts
from ..layers import PackedModule, attribute
from ..integrations.transformers.quantizer import mark_dense, mark_quantized


def _empty_twins(model: Any) -> dict[str, nn.Module]:
    """The modules that the architecture builds, on the meta device. A checkpoint must hold what they expect."""
    with torch.device("meta"):
        return dict(type(model)(model.config).named_modules())


def _fill(twin: Any, part: str, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> None:
    weight = weight.mT if isinstance(twin, Conv1D) or (part and twin.is_transposed) else weight
    for key, tensor in {"weight": weight, "bias": bias}.items():
        if tensor is not None:
            setattr(twin, attribute(part, key), nn.Parameter(tensor.detach().to(dtype).contiguous(), False))


def settle(model: Any) -> None:
    """After adapters have been merged into some of the layers, each of which is then an nn.Linear."""
    if getattr(model, "quantization_method", None) != METHOD:
        return
    listed = formats_in(model.config.quantization_config.to_dict())
    packed = {name: module.parts[part].format for name, (module, part) in packed_parts(model).items()}
    if merged := {name: m for name, m in model.named_modules() if name in listed and name not in packed}:
        twins = _empty_twins(model)
        for name, layer in merged.items():
            _fill(twins[name], "", layer.weight, layer.bias, layer.weight.dtype)
            model.set_submodule(name, twins[name].train(layer.training))
    if not packed:
        mark_dense(model)
    elif packed != listed:
        mark_quantized(model, describe(packed))


@torch.no_grad()
def dequantize(model: Any, dtype: torch.dtype) -> Any:
    """See transformers' `dequantize`."""
    if getattr(model, "peft_config", None):
        raise ValueError("model must have no adapter: call merge_and_unload() or unload() first")
    twins = _empty_twins(model)
    for name in [name for name, module in model.named_modules() if isinstance(module, PackedModule)]:
        module = model.get_submodule(name)
        for part, (format, _) in module.parts.items():
            weight, bias = format.dequantize(module.tensors(part)), getattr(module, attribute(part, "bias"))
            _fill(twins[name], part, weight, bias, dtype)
        model.set_submodule(name, twins[name].train(module.training))
    mark_dense(model)
    return model if dtype == model.dtype else model.to(dtype)
