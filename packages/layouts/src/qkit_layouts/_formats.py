"""The constants of the formats, and the shapes that follow from them."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

BLOCK = 32  # elements that share a scale
SCALE_MODES = ("up", "floor", "down", "mse")

# A matmul's activation, named after where an output's gate and up rows are. The kernels use the same numbers.
PLAIN, HALVES, INTERLEAVED = range(3)


@dataclass(frozen=True)
class Element:
    dtype: torch.dtype  # of the stored data
    per_byte: int
    mantissa_bits: int
    emin: int  # the exponents of the smallest and largest normal values
    emax: int
    largest: float


ELEMENTS = {
    "e2m1": Element(torch.uint8, 2, 1, 0, 2, 6.0),
    "e4m3": Element(torch.float8_e4m3fn, 1, 3, -6, 8, 448.0),
    "e5m2": Element(torch.float8_e5m2, 1, 2, -14, 15, 57344.0),
}


def ceil_div(n: int, step: int) -> int:
    return (n + step - 1) // step


def swizzled_value_shape(rows: int, columns: int) -> tuple[int, int]:
    return 4 * ceil_div(rows, 16), 128 * ceil_div(columns, 32)


def swizzled_scale_shape(rows: int, blocks: int, warps: int) -> tuple[int, int]:
    return warps * ceil_div(rows, 32 * warps), 64 * ceil_div(blocks, 2)


def resized(shape: Sequence[int], axis: int, length: int) -> list[int]:
    return [*shape[:axis], length, *shape[axis + 1 :]]


def new_quantized(x: Tensor, elem: str, *_: str) -> tuple[Tensor, Tensor]:
    data = x.new_empty(resized(x.shape, 1, x.shape[1] // ELEMENTS[elem].per_byte), dtype=torch.uint8)
    return data, data.new_empty(resized(x.shape, 1, ceil_div(x.shape[1], BLOCK)))


def new_dequantized(data: Tensor, scales: Tensor, elem: str, dtype: torch.dtype) -> Tensor:
    return data.new_empty(resized(data.shape, 1, data.shape[1] * ELEMENTS[elem].per_byte), dtype=dtype)
