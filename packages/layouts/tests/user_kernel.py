"""A kernel that a user might write round the device function."""

import torch
import triton
import triton.language as tl


@triton.jit
def _places(ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    return tl.arange(0, ROWS)[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :]


@triton.jit
def kernel(x, scale, out, FUNCTION: tl.constexpr, SHAPES: tl.constexpr, AXIS: tl.constexpr):
    tile = FUNCTION(tl.load(x + _places(SHAPES[0], SHAPES[1])), tl.load(scale + _places(SHAPES[2], SHAPES[3])), AXIS)
    tl.store(out + _places(SHAPES[4], SHAPES[5]), tile)


def decode(function, x, scale, shape, mx_axis):
    out = x.new_empty(shape, dtype=torch.bfloat16)
    kernel[(1,)](x.contiguous(), scale.contiguous(), out, function, (*x.shape, *scale.shape, *shape), mx_axis)
    return out
