"""A kernel that a user might write round the device function."""

import torch
import triton
import triton.language as tl


@triton.jit
def _places(LAYOUT: tl.constexpr):
    return tl.arange(0, LAYOUT[0])[:, None] * LAYOUT[2] + tl.arange(0, LAYOUT[1])[None, :] * LAYOUT[3]


@triton.jit
def kernel(
    x, scale, out, FUNCTION: tl.constexpr, X: tl.constexpr, S: tl.constexpr, Y: tl.constexpr, AXIS: tl.constexpr
):
    tl.store(out + _places(Y), FUNCTION(tl.load(x + _places(X)), tl.load(scale + _places(S)), AXIS))


def decode(function, x, scale, shape, mx_axis):
    out = x.new_empty(shape, dtype=torch.bfloat16)
    kernel[(1,)](x, scale, out, function, *[(*t.shape, *t.stride()) for t in (x, scale, out)], mx_axis)
    return out
