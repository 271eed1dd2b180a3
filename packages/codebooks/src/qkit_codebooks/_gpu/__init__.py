"""The GPU kernels: tuned CUDA C++ where it covers the code, and Triton for everything."""

import functools
import importlib.util
import os
import shutil

from .._checks import warn_slow


def triton_problem() -> str | None:
    """Why Triton cannot run here. It builds its launchers with the machine's C compiler."""
    if importlib.util.find_spec("triton") is None:
        return "triton is not installed"
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    return None if compiler else "triton finds no C compiler"


@functools.cache
def available() -> bool:
    """Whether `_gpu.kernels` can be imported. If not, says so once."""
    if problem := triton_problem():
        warn_slow(f"{problem}, so trellis operations on the GPU use their slow PyTorch references")
    return not problem
