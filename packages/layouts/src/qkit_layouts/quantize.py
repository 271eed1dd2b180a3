"""To and from the MX formats."""

import math

import torch
from torch import Tensor

from ._checks import CODES, FLOATS, SCALES, check_axis, check_shape, check_tensor
from ._formats import BLOCK, ELEMENTS, SCALE_MODES, ceil_div, new_dequantized, new_quantized, resized
from ._ops import OPS
from ._runtime.checks import check_choice

_quantize = OPS.define("quantize", "(Tensor x, str elem, str scale_mode, str ties) -> (Tensor, Tensor)", new_quantized)
_dequantize = OPS.define(
    "dequantize", "(Tensor data, Tensor scales, str elem, ScalarType dtype) -> Tensor", new_dequantized
)


def _is_transposed(t: Tensor) -> bool:
    return t.dim() > 1 and not t.is_contiguous() and t.mT.is_contiguous()


def _swapped(axis: int, rank: int) -> int:
    return axis if axis < rank - 2 else 2 * rank - 3 - axis


def _around(t: Tensor, axis: int) -> Tensor:
    return t.reshape(math.prod(t.shape[:axis]), t.shape[axis], math.prod(t.shape[axis + 1 :]))


def quantize_mx(
    x: Tensor, axis: int = -1, *, elem: str = "e2m1", scale_mode: str = "up", ties: str = "even"
) -> tuple[Tensor, Tensor]:
    """Encodes x in blocks of 32 along `axis`. There is no gradient.

    Args:
        elem: "e2m1" (MXFP4, which needs an even length), or "e4m3" or "e5m2" (MXFP8).
        scale_mode: "up" never clips, "floor" is the OCP recipe, "down" is triton_kernels' ROUND_DOWN, and "mse" takes
            the scale with the least squared error.
        ties: "even", or for MXFP4 "away".

    Returns:
        The data (uint8 pairs of codes, or float8) and a uint8 scale for each block. A block that holds a NaN or an
        infinity gets the scale 255, which means NaN. Both are contiguous, or transposed views if x is one.
    """
    check_tensor("x", x, FLOATS)
    check_choice("elem", elem, ELEMENTS)
    check_choice("scale_mode", scale_mode, SCALE_MODES)
    check_choice(f"ties (with elem={elem!r})", ties, ("even", "away") if elem == "e2m1" else ("even",))
    axis, element = check_axis("axis", axis, x.shape), ELEMENTS[elem]
    if x.shape[axis] % element.per_byte:
        raise ValueError(f"x must have an even length on axis {axis}, as a byte holds two codes, got {list(x.shape)}")
    if _is_transposed(x):
        data, scales = quantize_mx(x.mT, _swapped(axis, x.dim()), elem=elem, scale_mode=scale_mode, ties=ties)
        return data.mT, scales.mT
    data, scales = _quantize(_around(x.detach(), axis), elem, scale_mode, ties)
    data, scales = (t.view(resized(x.shape, axis, t.shape[1])) for t in (data, scales))
    return data.view(element.dtype), scales


def dequantize_mx(data: Tensor, scales: Tensor, axis: int = -1, *, elem: str = "e2m1", dtype: torch.dtype) -> Tensor:
    """Each element times its block's scale, computed exactly and rounded once to `dtype`."""
    check_choice("elem", elem, ELEMENTS)
    check_choice("dtype", dtype, FLOATS)
    element = ELEMENTS[elem]
    check_tensor(f"data (with elem={elem!r})", data, CODES if elem == "e2m1" else (element.dtype, torch.uint8))
    check_tensor("scales", scales, SCALES, data)
    axis = check_axis("axis", axis, data.shape)
    length = data.shape[axis] * element.per_byte
    reason = f"one for every {BLOCK} of the {length} elements on axis {axis}"
    check_shape("scales", scales, resized(data.shape, axis, ceil_div(length, BLOCK)), reason)
    if _is_transposed(data):
        return dequantize_mx(data.mT, scales.mT, _swapped(axis, data.dim()), elem=elem, dtype=dtype).mT
    out = _dequantize(_around(data.view(torch.uint8), axis), _around(scales.view(torch.uint8), axis), elem, dtype)
    return out.view(resized(data.shape, axis, length))
