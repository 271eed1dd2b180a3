"""Every operation in plain PyTorch. These define the results, run on any device, and do not check their arguments."""

from .hopper import swizzle_scales, swizzle_values, unswizzle_scales, unswizzle_values
from .matmul import matmul, matmul_transposed
from .mx import dequantize, quantize

__all__ = [
    "dequantize",
    "matmul",
    "matmul_transposed",
    "quantize",
    "swizzle_scales",
    "swizzle_values",
    "unswizzle_scales",
    "unswizzle_values",
]
