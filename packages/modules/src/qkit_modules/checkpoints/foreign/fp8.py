"""FP8 with a scale for each block of weights, as in DeepSeek-V3 and Qwen3-FP8."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .codes import Coded, LayerDecoder, Tensors, blocks_in, expect, from_fp4, require, spread

_SCALES, _FP4_BLOCK = "_scale_inv", (1, 32)  # despite their name, they multiply


def _layer(shapes: Tensors, key: str, block: Sequence[int], has_fp4: bool) -> Coded:
    is_fp4 = has_fp4 and key in shapes and shapes[key].dtype == torch.int8
    sizes = [None] * max(shapes[key + _SCALES].dim(), 2)  # experts may be stacked
    *rows, columns = expect(shapes, key, torch.int8 if is_fp4 else torch.float8_e4m3fn, *sizes)
    shape, block = (*rows, columns * (1 + is_fp4)), _FP4_BLOCK if is_fp4 else block
    is_exponent = shapes[key + _SCALES].dtype == torch.uint8
    expect(shapes, key + _SCALES, torch.uint8 if is_exponent else None, *blocks_in(shape, block))

    def decode(files: Tensors) -> Tensor:
        codes, scales = files[key], files[key + _SCALES]
        scales = scales.view(torch.float8_e8m0fnu) if is_exponent else scales
        return (from_fp4(codes) if is_fp4 else codes.float()).mul_(spread(scales, block, shape))

    return Coded([key, key + _SCALES], shape, decode)


class BlockFP8(LayerDecoder):
    method = "fp8"

    def layers(self, settings: Mapping[str, Any], shapes: Tensors, files: Tensors) -> dict[str, Coded]:
        require(settings, "fmt", "e4m3")
        require(settings, "scale_fmt", "float", "ue8m0")
        has_fp4 = require(settings, "expert_dtype", "fp8", "fp4") == "fp4"
        if not isinstance(block := settings.get("weight_block_size"), list | tuple):
            raise ValueError(f"weight_block_size must be given, since FP8 is read only in blocks, got {block!r}")
        keys = [key.removesuffix(_SCALES) for key in shapes if key.endswith(_SCALES)]
        return {key: _layer(shapes, key, block, has_fp4) for key in keys}
