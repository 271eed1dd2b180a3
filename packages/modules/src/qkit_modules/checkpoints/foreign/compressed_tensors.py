"""compressed-tensors, which llm-compressor writes: packed integers, FP8, int8 and NVFP4."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .codes import Coded, LayerDecoder, Tensors, blocks_in, expect, fields, from_fp4, groups_of, owners, require, spread

_PACKED, _NVFP4 = "pack-quantized", "nvfp4-pack-quantized"
_LAYOUTS = _PACKED, _NVFP4, "float-quantized", "int-quantized", "naive-quantized"
_KEYS = "", "_packed", "_scale", "_shape", "_zero_point", "_global_scale", "_g_idx"


def _scheme(settings: Mapping[str, Any], name: str) -> Mapping[str, Any]:
    """A name counts before an expression, and that before a class."""
    groups = [each for each in settings["config_groups"].values() if each.get("weights")]
    targets = [(target, group) for group in groups for target in group["targets"]]
    found = [group for target, group in targets if target == name]
    found += [group for target, group in targets if target.startswith("re:") and re.match(target[3:], name)]
    found += [group for target, group in targets if target == ("Embedding" if "embed_tokens" in name else "Linear")]
    if not found and len(groups) != 1:  # its targets may have the model's names, and the files older ones
        raise ValueError(f"config_groups must have a scheme for {name}, which is quantized")
    return (found or groups)[0]


def _block(weights: Mapping[str, Any], outputs: int, inputs: int) -> Any:
    strategy = require(weights, "strategy", "tensor", "channel", "group", "tensor_group", "block")
    blocks = {"tensor": (outputs, inputs), "channel": (1, inputs), "block": weights.get("block_structure") or ()}
    return blocks.get(strategy, (1, weights.get("group_size")))


def _layer(settings: Mapping[str, Any], shapes: Tensors, files: Tensors, at: str) -> Coded:
    scheme, key = _scheme(settings, at[:-1]), f"{at}weight"
    layout, weights = (
        require({"format": scheme.get("format") or settings["format"]}, "format", *_LAYOUTS),
        scheme["weights"],
    )
    bits, has_zeros = weights["num_bits"], not weights.get("symmetric", True)
    if layout == _PACKED:
        require(weights, "type", "int")
        require(weights, "num_bits", *range(1, 9))
        expect(shapes, f"{key}_shape", shapes.get(f"{key}_shape", torch.empty(0, dtype=torch.int64)).dtype, 2)
        outputs, inputs = map(int, files[f"{key}_shape"])
        expect(shapes, f"{key}_packed", torch.int32, outputs, -(-inputs * bits // 32))
    elif layout == _NVFP4:
        require(weights, "symmetric", True)
        outputs, pairs = expect(shapes, f"{key}_packed", torch.uint8, None, None)
        expect(shapes, f"{key}_global_scale", None, 1)
        inputs = 2 * pairs
    else:
        dtype = torch.int8 if require(weights, "type", "int", "float") == "int" else torch.float8_e4m3fn
        outputs, inputs = expect(shapes, key, dtype, None, None)
    shape, block = (outputs, inputs), _block(weights, outputs, inputs)
    rows, groups = blocks_in(shape, block)
    if not rows * groups == shapes[f"{key}_scale"].numel() == 1:
        expect(shapes, f"{key}_scale", None, rows, groups)
    if weights.get("actorder") in ("group", "dynamic", True):
        expect(shapes, f"{key}_g_idx", torch.int32, inputs)
    has_packed_zeros = has_zeros and layout == _PACKED and block[0] == 1
    if has_packed_zeros:
        expect(shapes, f"{key}_zero_point", torch.int32, -(-rows * bits // 32), groups)
    elif has_zeros:
        expect(shapes, f"{key}_zero_point", torch.int8, *shapes[f"{key}_scale"].shape)

    def decode(files: Tensors) -> Tensor:
        group, scales = groups_of(files, f"{key}_g_idx", inputs, block[1], groups), files[f"{key}_scale"].float()

        def each(numbers: Tensor) -> Tensor:
            return spread(numbers.reshape(rows, groups), (block[0], 1), (outputs, groups))[:, group]

        if layout == _NVFP4:
            return from_fp4(files[f"{key}_packed"]) * each(scales / files[f"{key}_global_scale"].float())
        offset = 1 << bits - 1
        codes = (fields(files[f"{key}_packed"], bits, inputs) - offset if layout == _PACKED else files[key]).float()
        if has_zeros:
            zeros = files[f"{key}_zero_point"]
            codes -= each(fields(zeros.T, bits, rows).T - offset if has_packed_zeros else zeros)
        return codes.mul_(each(scales))

    return Coded([key + suffix for suffix in _KEYS], shape, decode)


class CompressedTensors(LayerDecoder):
    method = "compressed-tensors"

    def layers(self, settings: Mapping[str, Any], shapes: Tensors, files: Tensors) -> dict[str, Coded]:
        for key in ("transform_config", "sparsity_config", "moe_sparsity_config"):
            if settings.get(key):
                raise ValueError(f"{key} must be empty, since it changes what the weights mean, got {settings[key]!r}")
        require(settings, "quantization_status", "compressed")
        require(settings, "format", *_LAYOUTS, "mixed-precision")
        return {f"{at}weight": _layer(settings, shapes, files, at) for at in owners(shapes, "weight_scale")}
