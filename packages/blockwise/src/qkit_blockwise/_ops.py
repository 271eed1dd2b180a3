"""Registers operations with torch's dispatcher.

`reference`, `_cpu.kernels` and `_gpu.kernels` are three sets of *forms*: functions of the same names and arguments.
"""

import functools
import importlib
import importlib.util
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from ._checks import warn_slow
from ._cpu.library import library


def _module(name: str) -> ModuleType:
    return importlib.import_module(name, __package__)


@functools.cache
def _cpu_forms() -> ModuleType:
    return _module(".reference" if library() is None else "._cpu.kernels")


@functools.cache
def _gpu_forms() -> ModuleType:
    if importlib.util.find_spec("triton") is not None:
        return _module("._gpu.kernels")
    warn_slow("triton is not installed, so qkit-blockwise uses its slow PyTorch references on the GPU")
    return _module(".reference")


FORMS: dict[str, Callable[[], ModuleType]] = {"cpu": _cpu_forms, "cuda": _gpu_forms}


def forms_for(device: torch.device) -> ModuleType:
    if device.type in FORMS:
        return FORMS[device.type]()
    warn_slow(f"qkit-blockwise has no kernels for {device.type} devices, and uses its slow PyTorch references")
    return _module(".reference")


def operation(name: str, schema: str, fake: Callable[..., Any]) -> Callable[[Callable[..., Any]], Any]:
    """Makes an op of `run(forms, *arguments)`, on the device of its first argument. `run` checks what kernels rely on.

    Plain `define` and `impl`: `custom_op` would add more time to an eager call than many of the kernels take.
    """

    def register(run: Callable[..., Any]) -> Any:
        def dispatch(*arguments: Any) -> Any:
            device = arguments[0].device
            if device.type in FORMS and torch.is_autocast_enabled(device.type):
                with torch.autocast(device.type, enabled=False):  # it would lower the precision of products inside
                    return run(forms_for(device), *arguments)
            return run(forms_for(device), *arguments)

        qualified = f"qkit_blockwise::{name}"
        torch.library.define(qualified, schema, tags=(torch.Tag.pt2_compliant_tag,))
        torch.library.impl(qualified, "default", dispatch)
        torch.library.register_fake(qualified, fake)
        return getattr(torch.ops.qkit_blockwise, name).default

    return register
