"""Loads the build of the package's C++ kernels that suits this processor, and calls into it."""

import ctypes
import functools
import os
import struct
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from . import DISTRIBUTION, PACKAGE
from .checks import check_choice

BUILDS = ("portable", "avx2", "avx512")


@functools.cache
def _open(build: str) -> ctypes.CDLL:
    place = Path(PACKAGE, "_cpu", f"lib{PACKAGE}_{build}.so")
    path = Path(__file__).parents[2] / place
    if not path.exists():  # an editable install keeps built files apart from the sources
        path = Path(str(metadata.distribution(DISTRIBUTION).locate_file(place)))
    return ctypes.CDLL(str(path))


def supported_builds() -> tuple[str, ...]:
    """The builds that run here, slowest first; none if the package was installed without a compiler."""
    try:
        return BUILDS[: _open("portable").qkit_cpu_level() + 1]
    except (OSError, metadata.PackageNotFoundError):
        return ()


def chosen_build() -> str:
    """The fastest build, or the one that QKIT_CPU_BUILD names."""
    builds = supported_builds()
    check_choice("QKIT_CPU_BUILD", build := os.environ.get("QKIT_CPU_BUILD") or builds[-1], builds)
    return build


@functools.cache
def library() -> ctypes.CDLL | None:
    return _open(chosen_build()) if supported_builds() else None


@functools.cache
def _parallel_for() -> int | None:
    """The address of the function that lends torch's threads to the kernels."""
    (path, *_) = (Path(torch.__file__).parent / "lib").glob("*torch_cpu.[sd][oyl]*")
    return ctypes.cast(ctypes.CDLL(str(path)).torch_parallel_for, ctypes.c_void_p).value


def _argument(value: Any) -> Any:
    if type(value) is int:
        return value
    if type(value) is list:
        return struct.pack(f"{len(value)}q", *value)
    return value.data_ptr() if isinstance(value, Tensor) else value


def call(name: str, *arguments: Any) -> int:
    """Calls a function of the C interface. A tensor, a list of integers or a ctypes array is passed as a pointer."""
    function = getattr(library(), name)
    if function.argtypes is None:
        function.restype = ctypes.c_int64
        function.argtypes = [ctypes.c_void_p] * (len(arguments) + 1)
    return function(_parallel_for(), *map(_argument, arguments))


class Product:
    """A linear layer, or a stack of them, that native code can call at `address`, as product.h describes.

    Args:
        function: The library's function that completes the struct.
        fields: The library's own part of it. Tensors must be contiguous, and are kept alive.
    """

    def __init__(self, function: str, outputs: int, inputs: int, *fields: int | Tensor | None) -> None:
        self._kept = [field.detach() for field in fields if isinstance(field, Tensor)]
        numbers = 0, 0, 0, 0, outputs, inputs, *(_argument(field) or 0 for field in fields)
        self._struct = (ctypes.c_int64 * len(numbers))(*numbers)
        call(function, self._struct)
        self.address, self.row_bytes = ctypes.addressof(self._struct), int(self._struct[3])
        self.outputs, self.inputs = outputs, inputs
