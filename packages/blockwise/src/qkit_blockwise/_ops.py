"""Registers operations with torch's dispatcher.

`reference`, `_cpu.kernels` and `_gpu.kernels` are three sets of *forms*: functions of the same names and arguments.
"""

import functools
import importlib
import importlib.util
import os
import shutil
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ._checks import warn_slow
from ._cpu.library import library


def _module(name: str) -> ModuleType:
    return importlib.import_module(name, __package__)


@functools.cache
def _cpu_forms() -> ModuleType:
    return _module(".reference" if library() is None else "._cpu.kernels")


def triton_problem() -> str | None:
    """Why Triton cannot run here. It builds its launchers with the machine's C compiler."""
    if importlib.util.find_spec("triton") is None:
        return "triton is not installed"
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    return None if compiler else "triton finds no C compiler"


@functools.cache
def _gpu_forms() -> ModuleType:
    if problem := triton_problem():
        warn_slow(f"{problem}, so qkit-blockwise uses its slow PyTorch references on the GPU")
    return _module(".reference" if problem else "._gpu.kernels")


FORMS: dict[str, Callable[[], ModuleType]] = {"cpu": _cpu_forms, "cuda": _gpu_forms}
KERNELS: dict[str, Callable[..., Any]] = {}  # what the dispatcher calls for each op
_PLAIN = (Tensor, torch.nn.Parameter)


def forms_for(kind: str) -> ModuleType:
    if kind in FORMS:
        return FORMS[kind]()
    warn_slow(f"qkit-blockwise has no kernels for {kind} devices, and uses its slow PyTorch references")
    return _module(".reference")


def operation(name: str, schema: str, fake: Callable[..., Any]) -> Callable[[Callable[..., Any]], Any]:
    """Makes an op of `run(forms, *arguments)`, on the device of its first argument. `run` checks what kernels rely on.

    Plain `define` and `impl`: `custom_op` would add more time to an eager call than many of the kernels take.
    """

    def register(run: Callable[..., Any]) -> Any:
        def dispatch(*arguments: Any) -> Any:
            kind = arguments[0].device.type
            if kind not in FORMS or not torch.is_autocast_enabled(kind):
                return run(forms_for(kind), *arguments)
            torch.set_autocast_enabled(kind, False)  # it would lower the precision of products inside
            try:
                return run(forms_for(kind), *arguments)
            finally:
                torch.set_autocast_enabled(kind, True)

        qualified = f"qkit_blockwise::{name}"
        torch.library.define(qualified, schema, tags=(torch.Tag.pt2_compliant_tag,))
        torch.library.impl(qualified, "default", dispatch)
        torch.library.register_fake(qualified, fake)
        KERNELS[name] = dispatch
        return getattr(torch.ops.qkit_blockwise, name).default

    return register


def unobserved(*tensors: Tensor | None) -> bool:
    """Whether the dispatcher would do nothing for these but autograd and the kernel: no tracing, mode or subclass.

    It takes longer over that than a GPU takes to multiply a vector by a 4-bit matrix.
    """
    if torch.compiler.is_compiling():
        return False
    for tensor in tensors:
        if tensor is not None and (type(tensor) not in _PLAIN or tensor.is_meta):
            return False
    state = torch._C
    return not (
        state._len_torch_dispatch_stack()
        or state._is_torch_function_mode_enabled()
        or state._are_functorch_transforms_active()
        or state._is_tracing()
        or torch.autograd.forward_ad._current_level >= 0
    )
