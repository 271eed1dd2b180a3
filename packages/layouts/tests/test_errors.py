import re

import pytest
import qkit_layouts as ql
import torch
from qkit_layouts import HopperMXScaleLayout as Scales
from qkit_layouts import HopperMXValueLayout as Values
from qkit_layouts import MXFP4Weight as Weight

X, COUNTS = torch.ones(4, 64), torch.tensor([1, 3])
DATA, SCALES = ql.quantize_mx(torch.ones(2, 6, 64))
DENSE, STACK = Weight.pack(DATA[0], SCALES[0]), Weight.pack(DATA, SCALES)


def grouped(x=X, weight=STACK, counts=COUNTS, **options):
    return ql.grouped_mxfp4_matmul(x, weight, counts, **options)


CASES = {
    "x must have an even length on axis 1, as a byte holds two codes, got [4, 33]": lambda: ql.quantize_mx(X[:, :33]),
    "axis must be between -2 and 1, got 2": lambda: ql.quantize_mx(X, 2),
    "axis=-1 must name an axis": lambda: ql.quantize_mx(X[0, 0]),
    "x must have one of the dtypes": lambda: ql.quantize_mx(X.double()),
    "elem must be one of 'e2m1', 'e4m3', 'e5m2', got 'fp4'": lambda: ql.quantize_mx(X, elem="fp4"),
    "scale_mode must be one of": lambda: ql.quantize_mx(X, scale_mode="ceil"),
    "ties (with elem='e4m3') must be one of 'even', got 'away'": lambda: ql.quantize_mx(X, elem="e4m3", ties="away"),
    "scales must have shape [2, 6, 2] (one for every 32 of the 64 elements on axis 2), got [2, 6, 1]": lambda: (
        ql.dequantize_mx(DATA, SCALES[..., :1], dtype=X.dtype)
    ),
    "data (with elem='e2m1') must have": lambda: ql.dequantize_mx(*ql.quantize_mx(X, elem="e4m3"), dtype=X.dtype),
    "dtype must be one of": lambda: ql.dequantize_mx(DATA, SCALES, dtype=torch.int8),
    "scales must be on the device": lambda: ql.dequantize_mx(DATA, SCALES.to("meta"), dtype=X.dtype),
    "mx_axis must be one of the last two axes of [2, 6, 32], got 0": lambda: Values(DATA.shape, 0),
    "mx_axis must be one of the last two axes of [2, 6, 2], got -3": lambda: Scales(SCALES.shape, -3),
    "shape must have at least 2 axes, got [32]": lambda: Values([32], 0),
    "shape must be a sequence of sizes, got Tensor": lambda: Values(DATA, 1),
    "mma_version must be one of 2, 3, got 4": lambda: Values(DATA.shape, 1, 4),
    "num_warps must be a power of two, got 6": lambda: Scales(SCALES.shape, 1, 6),
    "data must have shape [2, 6, 32] (for a layout": lambda: Values(DATA.shape, 2).swizzle_data(DATA.mT),
    "data must have shape [2, 4, 128]": lambda: Values(DATA.shape, 2).unswizzle_data(DATA),
    "scales must have shape [2, 6, 2] (one for every 32": lambda: Weight.pack(DATA, SCALES[:, :5]),
    "data must be a matrix or a stack of them, got shape [32]": lambda: Weight.pack(DATA[0, 0], SCALES[0, 0]),
    "scale_layout must have shape [2, 6, 2] and mx_axis=2": lambda: Weight.from_swizzled(
        STACK.data, STACK.scales, Values(DATA.shape, 2), Scales(SCALES.shape, 1)
    ),
    "scales must have shape [2, 8, 64]": lambda: Weight(STACK.data, STACK.scales, 6, 64, scale_warps=8),
    "in_features must be even": lambda: Weight(STACK.data, STACK.scales, 6, 63),
    "device must be a device, got torch.float16": lambda: DENSE.to(torch.float16),
    "weight must be an MXFP4Weight": lambda: ql.mxfp4_matmul(X, DATA),
    "weight must be [N, K], got [2, 6, 64]": lambda: ql.mxfp4_matmul(X, STACK),
    "x must end in the weight's 64 inputs, got shape [4, 62]": lambda: ql.mxfp4_matmul(X[:, 2:], DENSE),
    "bias must have shape [6]": lambda: ql.mxfp4_matmul(X, DENSE, X[0]),
    "x must be on the device": lambda: ql.mxfp4_matmul(X.to("meta"), DENSE),
    "x must be [tokens, K]": lambda: grouped(X[None]),
    "counts must have shape [2]": lambda: grouped(counts=COUNTS[:1]),
    "must add up to at most the 4 rows, got tensor([2, 4])": lambda: grouped(counts=COUNTS + 1),
    "counts must not be negative": lambda: grouped(counts=COUNTS - 2),
    "gather must be in [0, 8), the rows of x times top_k, got 8": lambda: grouped(gather=torch.arange(5, 9), top_k=2),
    "without gather it must be 1, got 2": lambda: grouped(top_k=2),
    "gate_weights must have shape [4]": lambda: grouped(gate_weights=X[0]),
    "activation must be one of None, 'swiglu', 'gpt-oss', got 'gelu'": lambda: grouped(activation="gelu"),
    "alpha and limit need an activation": lambda: grouped(limit=7),
    "limit a positive one, got 1.0 and -1": lambda: grouped(activation="swiglu", limit=-1),
    "needs an even number of weight rows (gate and up), got 5": lambda: grouped(
        weight=Weight.pack(DATA[:, :5], SCALES[:, :5]), activation="swiglu"
    ),
}


@pytest.mark.parametrize("message", CASES)
def test_bad_input_is_named(message):
    with pytest.raises((TypeError, ValueError), match=re.escape(message)):
        CASES[message]()
