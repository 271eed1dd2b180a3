"""A quantized model's files as those of a dense one. Each tensor is decoded when it is read."""

import functools
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from .. import _compat
from ..formats import QuantizedWeight
from ..hf.experts import as_parameter, dense_stack, parameter_name
from ..hf.opened import Opened
from ..hf.stored import Stored
from ..hf.swap import packed_parts
from ..hf.tensor_files import LazyTensors, TensorFiles
from .foreign.codes import DECODERS, Coded, Tensors, expect
from .foreign.format_hooks import read_layers

# Scales with which an engine may round activations or the cache. The weights do not depend on them.
_OF_ACTIVATIONS = re.compile(r"\.((input|output|activation|[qkv]|kv)_(global_)?(scale|zero_point))$")


class Decoded(LazyTensors):
    """The other tensors pass through."""

    def __init__(self, files: LazyTensors, layers: Mapping[str, Coded], dtype: torch.dtype) -> None:
        self.files, self.layers, self.dtype = files, layers, dtype
        used = {key for layer in layers.values() for key in layer.keys}
        self.shapes = {key: tensor for key, tensor in files.shapes.items() if key not in used}
        self.shapes |= {key: torch.empty(*layer.shape, dtype=dtype, device="meta") for key, layer in layers.items()}

    def __getitem__(self, name: str) -> Tensor:
        return (
            self.layers[name].decode(self.files).to(self.dtype).contiguous()
            if name in self.layers
            else self.files[name]
        )


def decoded_count(stored: Stored) -> int:
    """Of the layers in the files."""
    tensors: Any = stored.tensors
    count = 0
    while isinstance(tensors, Decoded):
        count, tensors = len(tensors.layers), tensors.files
    return count


def _turned(layer: Coded) -> Coded:
    *stack, rows, columns = layer.shape
    return Coded(layer.keys, (*stack, columns, rows), lambda files: layer.decode(files).mT)


def _of_our_formats(config: Mapping[str, Any], files: TensorFiles) -> dict[str, Coded]:
    """The layers that `load` would keep packed."""
    rest, layers, keys = files.mapped(), dict[str, Coded](), dict[str, list[str]]()
    found = read_layers(config, rest)
    for key in files.keys() - rest.keys():
        ends = (end.start() for end in reversed(list(re.finditer("[._]", key))))
        keys.setdefault(next((key[:end] for end in ends if key[:end] in found), ""), []).append(key)

    def decode(name: str, files: Tensors) -> Tensor:
        weight = read_layers(config, {key: files[key] for key in (*keys[name], *keys.get("", ()))})[name]
        for key, value in weight.format.reserved.items():
            if (weight.tensors[key] == value).any():
                raise ValueError(f"weights must be finite, but {name} holds {value}, which stands for NaN")
        return weight.format.dequantize(weight.tensors)

    for name, weight in found.items():
        layer = Coded([*keys[name], *keys.get("", ())], _shape(weight), functools.partial(decode, name))
        layers[f"{name}.weight" if len(layer.shape) == 2 else name] = layer if len(layer.shape) == 2 else _turned(layer)
    return layers


def _shape(weight: QuantizedWeight) -> tuple[int, ...]:
    """gpt-oss has stacks, which its dense form holds transposed."""
    single = weight.format.stored()["weight"]
    return (
        *weight.tensors["weight"].shape[: max(weight.tensors["weight"].dim() - single.dim(), 0)],
        *weight.format.shape,
    )


def _stacked(stored: Stored, tensors: LazyTensors) -> dict[str, Coded]:
    def decode(module: Any, part: str, keys: list[str], files: Tensors) -> Tensor:
        return as_parameter(module, part, torch.cat([files[key] for key in keys]).view(dense_stack(module, part).shape))

    layers = {}
    for key, name, keys in stored.unstacked():
        module, part = stored.model.get_submodule(name.rpartition(".")[0]), name.rpartition(".")[2]
        experts, rows, columns = dense_stack(module, part).shape
        for each in keys:
            expect(tensors.shapes, each, None, experts * rows // len(keys), columns)
        layers[key] = Coded(keys, getattr(module, part).shape, functools.partial(decode, module, part, keys))
    return layers


def foreign_tensors(model: Any, config: Mapping[str, Any], files: TensorFiles, dtype: torch.dtype) -> Stored:
    """For the dense `model`, from another tool's checkpoint with this config.json."""
    settings = config.get("quantization_config") or {}
    if decoder := DECODERS.get(method := settings.get("quant_method", "qtip")):
        try:
            layers = decoder.layers(settings, files.shapes, files)
        except (KeyError, AttributeError, re.error) as error:
            raise ValueError(f"its quantization_config is malformed ({type(error).__name__}: {error})") from error
    else:
        layers = _of_our_formats(config, files)
    if not layers:
        raise no_known_layer(method)
    names, modules = Stored(model, {}), dict(model.named_modules())
    for key, layer in layers.items():
        if isinstance(modules.get(names.renamed(key)[0].rpartition(".")[0]), Conv1D):
            layers[key] = _turned(layer)
    tensors = Decoded(files, layers, dtype)
    for key, tensor in list(tensors.shapes.items()):
        if tensor.is_floating_point() and tensor.itemsize == 1 and tensor.dim() > 1:
            raise ValueError(f"{key} is in {tensor.dtype}, so it must have scales, and has none")
        is_spare_bias = (
            key.endswith(".bias") and f"{key[:-4]}weight" in layers and names.renamed(key)[0] not in names.state
        )
        if (_OF_ACTIVATIONS.search(key) and names.renamed(key)[0] not in names.state) or (
            is_spare_bias and not files[key].any()
        ):
            del tensors.shapes[key]
    stored = Stored(model, tensors)
    stored = Stored(model, Decoded(tensors, stacks, dtype)) if (stacks := _stacked(stored, tensors)) else stored
    # Whole blocks may be spare, as in a dense model. Within one that is used, an unknown tensor may change the weights.
    for key in stored.unused:
        path = names.renamed(key)[0].split(".")
        holder = next(modules[at] for end in range(len(path), -1, -1) if (at := ".".join(path[:end])) in modules)
        is_known = any(re.search(each, key) for each in ("inv_freq$", *_compat.spare_tensors(model)))
        if not (is_known or holder is model or isinstance(holder, nn.ModuleList)):
            raise ValueError(f"{key} is not a tensor of this model")
    return stored


def no_known_layer(method: str) -> ValueError:
    known = ", ".join(["qkit", "bitsandbytes", "exl3", "mxfp4", *DECODERS])
    return ValueError(f"it has no layer of QTIP, nor of a quant_method among {known}; its quant_method is {method!r}")


def own_tensors(model: Any, packed: Opened, dtype: torch.dtype) -> Stored:
    """For the dense `model`, from one whose layers are packed, and whose files are `packed`."""
    state, layers = model.state_dict(), dict[str, Coded]()

    def decode(owner: str, module: Any, part: str, _: Tensors) -> Tensor:
        weight, dense = module.parts[part].format.dequantize(packed.part(owner, part)), model.get_submodule(owner)
        return as_parameter(dense, part, weight) if part else weight.T if isinstance(dense, Conv1D) else weight

    for name, (module, part) in packed_parts(packed.model).items():
        owner, key = (name.rpartition(".")[0], parameter_name(name)) if part else (name, f"{name}.weight")
        layers[key] = Coded((), state[key].shape, functools.partial(decode, owner, module, part))
    tensors = Decoded(packed.stored, layers, dtype)
    tensors.shapes = {name: tensor for name, tensor in tensors.shapes.items() if name in state}
    return Stored(model, tensors, converts=False)
