"""Finds and loads the build of the C++ kernels that suits this processor."""

import ctypes
import functools
import os
from importlib import metadata
from pathlib import Path

import torch
from torch import Tensor

from .._checks import check_choice, warn_slow

BUILDS = ("portable", "avx2", "avx512")


def _open(build: str) -> ctypes.CDLL:
    name = f"libqkit_codebooks_{build}.so"
    path = Path(__file__).with_name(name)
    if not path.exists():  # an editable install keeps built files apart from the sources
        path = Path(str(metadata.distribution("qkit-codebooks").locate_file(f"qkit_codebooks/_cpu/{name}")))
    return ctypes.CDLL(str(path))


@functools.cache
def supported_builds() -> tuple[str, ...]:
    """The builds that run here, slowest first; none if the package was installed without a compiler."""
    try:
        return BUILDS[: _open("portable").qkit_cpu_level() + 1]
    except (OSError, metadata.PackageNotFoundError):
        return ()


@functools.cache
def library() -> ctypes.CDLL | None:
    """The fastest build, or the one that QKIT_CPU_BUILD names."""
    builds = supported_builds()
    if not builds:
        warn_slow("qkit-codebooks was installed without a C++ compiler, so the CPU uses slow PyTorch references")
        return None
    build = os.environ.get("QKIT_CPU_BUILD") or builds[-1]
    check_choice("QKIT_CPU_BUILD", build, builds)
    return _open(build)


@functools.cache
def _parallel_for() -> int:
    folder = Path(torch.__file__).parent / "lib"
    names = ("libtorch_cpu.so", "libtorch_cpu.dylib", "torch_cpu.dll")
    runtime = ctypes.CDLL(str(next(folder / name for name in names if (folder / name).exists())))
    return ctypes.cast(runtime.torch_parallel_for, ctypes.c_void_p).value or 0


def call(name: str, *arguments: Tensor | int | None) -> int:
    """Calls a function of api.h. After `torch_parallel_for`, each parameter is a pointer or a 64-bit integer."""
    function = getattr(library(), name)
    if function.argtypes is None:
        function.restype = ctypes.c_int64
        function.argtypes = [ctypes.c_int64] * (len(arguments) + 1)
    return function(_parallel_for(), *[a.data_ptr() if isinstance(a, Tensor) else a or 0 for a in arguments])
