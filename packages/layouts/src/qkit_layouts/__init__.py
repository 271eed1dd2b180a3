"""MXFP4 and MXFP8: quantizing, the Hopper swizzles, and fused dense and per-expert matmuls."""

from typing import Any

from . import reference
from ._ops import describe_kernels
from ._runtime.warning import SlowPathWarning
from .hopper import HopperMXScaleLayout, HopperMXValueLayout
from .matmul import grouped_mxfp4_matmul, mxfp4_matmul
from .quantize import dequantize_mx, quantize_mx
from .weight import MXFP4Weight

__all__ = [
    "HopperMXScaleLayout",
    "HopperMXValueLayout",
    "MXFP4Weight",
    "SlowPathWarning",
    "dequantize_mx",
    "describe_kernels",
    "grouped_mxfp4_matmul",
    "mxfp4_matmul",
    "quantize_mx",
    "reference",
]


def __getattr__(name: str) -> Any:
    """The Triton device functions, which are loaded on demand so that the rest works without Triton."""
    if name in ("mxfp4_to_bf16_triton", "mxfp4_to_bf16_portable"):
        from ._gpu.triton import decode as triton_decode

        return getattr(triton_decode, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
