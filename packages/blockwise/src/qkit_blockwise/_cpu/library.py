"""Loads the build of the C++ kernels that suits this processor, and calls into it."""

import ctypes
import functools
import os
import struct
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .._checks import check_choice, warn_slow

BUILDS = ("portable", "avx2", "avx512")


@functools.cache
def _open(build: str) -> ctypes.CDLL:
    path = Path(__file__).with_name(f"libqkit_blockwise_{build}.so")
    if not path.exists():  # an editable install keeps built files apart from the sources
        path = Path(str(metadata.distribution("qkit-blockwise").locate_file(Path(*path.parts[-3:]))))
    return ctypes.CDLL(str(path))


def supported_builds() -> tuple[str, ...]:
    """The builds that run here, slowest first; none if the package was installed without a compiler."""
    try:
        return BUILDS[: _open("portable").qkit_cpu_level() + 1]
    except (OSError, metadata.PackageNotFoundError):
        return ()


@functools.cache
def library() -> ctypes.CDLL | None:
    """The fastest build, or the one that QKIT_CPU_BUILD names."""
    if not (builds := supported_builds()):
        warn_slow("qkit-blockwise was installed without GCC or Clang, so the CPU uses slow PyTorch references")
        return None
    check_choice("QKIT_CPU_BUILD", build := os.environ.get("QKIT_CPU_BUILD") or builds[-1], builds)
    return _open(build)


@functools.cache
def _parallel_for() -> int | None:
    folder = Path(torch.__file__).parent / "lib"
    runtime = ctypes.CDLL(str(next(folder.glob("*torch_cpu.[sd][oyl]*"))))
    return ctypes.cast(runtime.torch_parallel_for, ctypes.c_void_p).value


def words(*values: Tensor | int | None) -> list[int]:
    """Addresses and integers, as the C interface takes them."""
    return [value.data_ptr() if isinstance(value, Tensor) else int(value or 0) for value in values]


def call(name: str, *arguments: Any) -> None:
    """Calls a function of `csrc`. A list of integers is passed as a pointer to them, and so is a ctypes array."""
    function = getattr(library(), name)
    if function.argtypes is None:
        function.restype, function.argtypes = None, [ctypes.c_void_p] * (len(arguments) + 1)
    function(_parallel_for(), *map(_argument, arguments))


def _argument(value: Any) -> Any:
    if type(value) is int:
        return value
    if type(value) is list:
        return struct.pack(f"{len(value)}q", *value)
    return value.data_ptr() if isinstance(value, Tensor) else value
