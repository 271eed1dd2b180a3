"""The GPU kernels: tuned CUDA C++ where it covers the code, and Triton for everything."""

import functools
import importlib.util

from .._checks import warn_slow


@functools.cache
def available() -> bool:
    """Whether `_gpu.kernels` can be imported. If not, says so once."""
    found = importlib.util.find_spec("triton") is not None
    if not found:
        warn_slow("triton is not installed, so trellis operations on the GPU use their slow PyTorch references")
    return found
