"""Registers an operation's three forms with torch's dispatcher.

`reference`, `_cpu.kernels` and `_gpu.kernels` each have a function of the same name and arguments per operation.
"""

import functools
import importlib
from collections.abc import Callable
from types import ModuleType

import torch
from torch import Tensor

from . import _gpu, reference
from ._checks import warn_slow
from ._cpu.library import library
from .factors import factor_order


@functools.cache
def _cpu_forms() -> ModuleType:
    return reference if library() is None else importlib.import_module("._cpu.kernels", __package__)


@functools.cache
def _gpu_forms() -> ModuleType:
    return importlib.import_module("._gpu.kernels", __package__) if _gpu.available() else reference


def forms_for(forms: ModuleType, dtype: torch.dtype, *sizes: int) -> ModuleType:
    """`forms`, unless the dtype or the size of a transform is one that only the reference has."""
    if forms is reference or dtype == torch.float64:
        return reference
    for n in sizes:
        if not forms.transforms(n):
            warn_slow(
                f"no kernel has the transform of size {n} (its factor has order {factor_order(n)}): using PyTorch's"
            )
            return reference
    return forms


FORMS = {"cpu": _cpu_forms, "cuda": _gpu_forms}


def operation(name: str, schema: str) -> Callable[[Callable[..., Tensor]], torch.library.CustomOpDef]:
    """Makes an op of `run(forms, *arguments)`, which must return a new contiguous tensor."""

    def register(run: Callable[..., Tensor]) -> torch.library.CustomOpDef:
        def on(device: str, *arguments: object) -> Tensor:
            if not torch.is_autocast_enabled(device):
                return run(FORMS[device](), *arguments)
            with torch.autocast(device, enabled=False):  # it would lower the precision of the products inside
                return run(FORMS[device](), *arguments)

        def elsewhere(*arguments: object) -> Tensor:
            warn_slow("trellis kernels exist for CPUs and CUDA GPUs only: this device uses the PyTorch references")
            return run(reference, *arguments)

        op = torch.library.custom_op(f"qkit_codebooks::{name}", elsewhere, mutates_args=(), schema=schema)
        for device in FORMS:
            op.register_kernel(device, functools.partial(on, device))
        return op

    return register
