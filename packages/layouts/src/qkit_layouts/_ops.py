"""Registers an operation with torch's dispatcher: its reference everywhere, and its kernels on a GPU."""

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
    """An operation on a GPU cannot use its fastest kernel."""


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
        warn_slow(f"{problem}, so MX operations on the GPU use their slower PyTorch references")
        return reference
    return importlib.import_module("._gpu.kernels", __package__)


FORMS: dict[str, Callable[[], ModuleType]] = {"default": lambda: reference, "cuda": _gpu_forms}


def operation(name: str, schema: str, fake: Callable[..., Any]) -> Any:
    """The op that runs the function called `name` in `reference` or `_gpu.kernels`."""
    qualified = f"qkit_layouts::{name}"
    torch.library.define(qualified, schema, tags=(torch.Tag.pt2_compliant_tag,))
    for device in FORMS:
        torch.library.impl(qualified, device, lambda *values, on=device: getattr(FORMS[on](), name)(*values))
    torch.library.register_fake(qualified, fake)
    return getattr(torch.ops.qkit_layouts, name).default
