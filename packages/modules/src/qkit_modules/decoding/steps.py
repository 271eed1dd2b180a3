"""Chooses between `kernels` and `reference`."""

import functools
import importlib
import importlib.util
import os
import shutil
import warnings
from types import ModuleType

import torch
from torch import Tensor

from . import reference


@functools.cache
def _gpu_steps() -> ModuleType:
    if importlib.util.find_spec("triton") is None:
        problem = "triton is not installed"
    elif not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):  # it builds its launchers in C
        problem = "triton finds no C compiler"
    else:
        return importlib.import_module("._gpu.kernels", __package__)
    warnings.warn(f"{problem}, so generation uses its slow PyTorch steps on the GPU", stacklevel=2)
    return reference


def steps_for(x: Tensor) -> ModuleType:
    return _gpu_steps() if x.is_cuda and x.dtype != torch.float64 else reference
