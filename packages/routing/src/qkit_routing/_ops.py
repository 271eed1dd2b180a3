"""Registers an operation with torch's dispatcher: its reference everywhere, and its kernels on a GPU.

Plain `define` and `impl`, since `custom_op` adds more time to an eager call than the kernels take.
"""

import functools
import importlib
import importlib.util
import os
import shutil
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from . import reference


class SlowPathWarning(UserWarning):
    """An operation on a GPU runs on its PyTorch reference."""


@functools.cache
def warn_slow(message: str) -> None:
    warnings.warn(message, SlowPathWarning, stacklevel=2)


def triton_problem() -> str | None:
    """Why Triton cannot run here. It builds its launchers with the machine's C compiler."""
    if importlib.util.find_spec("triton") is None:
        return "triton is not installed"
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    return None if compiler else "triton finds no C compiler"


@functools.cache
def _gpu_forms() -> ModuleType:
    if problem := triton_problem():
        warn_slow(f"{problem}, so routing on the GPU uses its slower PyTorch references")
        return reference
    return importlib.import_module("._gpu.kernels", __package__)


FORMS: dict[str, Callable[[], ModuleType]] = {"default": lambda: reference, "cuda": _gpu_forms}


def unobserved(x: torch.Tensor) -> bool:
    """Whether the dispatcher would only hand `x` to the GPU form: nothing traces, transforms or differentiates it."""
    return not (
        torch.compiler.is_compiling()
        or type(x) is not torch.Tensor
        or not x.is_cuda
        or x.is_neg()
        or x.requires_grad
        or torch._C._len_torch_dispatch_stack()
        or torch._C._len_torch_function_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._get_tracing_state()
    )


def operation(
    name: str,
    schema: str,
    fake: Callable[..., Any],
    backward: Callable[..., Any] | None = None,
    keep: Callable[..., None] | None = None,
) -> Any:
    """The op that runs the function called `name` in `reference` or `_gpu.kernels`."""

    def on(device: str, *arguments: Any) -> Any:
        return getattr(FORMS[device](), name)(*arguments)

    qualified = f"qkit_routing::{name}"
    torch.library.define(qualified, schema, tags=(torch.Tag.pt2_compliant_tag,))
    for device in FORMS:
        torch.library.impl(qualified, device, functools.partial(on, device))
    torch.library.register_fake(qualified, fake)
    if backward is not None:
        torch.library.register_autograd(qualified, backward, setup_context=keep)
    return getattr(torch.ops.qkit_routing, name).default
