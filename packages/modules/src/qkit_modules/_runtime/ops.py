"""Registers operations with torch's dispatcher, and chooses the kernels that each device gets."""

import importlib
import importlib.util
import os
import shutil
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from . import DISTRIBUTION, PACKAGE, cards, native, nvrtc
from ._compat import any_autocast, is_watched
from .warning import warn_slow

Function = Callable[..., Any]
_ORDINARY = (Tensor, torch.nn.Parameter)


def _gpu_problem(device: torch.device) -> str | None:
    if (card := cards.card_of(device)).arch < cards.OLDEST_ARCH:
        return f"the kernels need an NVIDIA GPU of sm_{cards.OLDEST_ARCH} or later, and this is {card.name}"
    if importlib.util.find_spec("triton") is None:
        return "triton is not installed"
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")  # it builds its launchers in C
    return None if compiler else "triton finds no C compiler"


def _with_shortcut(op: Function, kernel: Function, schema: str, backward: Any, keep: Any) -> Function:
    """The one way round the dispatcher, which takes longer than a GPU takes to multiply a vector by a 4-bit matrix."""
    kinds = [argument.split()[0] for argument in schema[1:].partition(") ->")[0].split(", ")]
    singles = [i for i, kind in enumerate(kinds) if kind.startswith("Tensor") and not kind.endswith("[]")]
    lists = [i for i, kind in enumerate(kinds) if kind.startswith("Tensor") and kind.endswith("[]")]

    def forward(ctx: Any, *arguments: Any) -> Any:
        output = kernel(*arguments)
        keep(ctx, arguments, output)
        return output

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    differentiable = type("Eager", (torch.autograd.Function,), methods).apply if backward else op  # type: ignore[attr-defined]

    def call(*arguments: Any) -> Any:
        if torch.compiler.is_compiling() or is_watched():
            return op(*arguments)
        tensors, needs_gradient = [arguments[i] for i in singles], False
        for i in lists:
            tensors += arguments[i]
        for tensor in tensors:
            if tensor is not None:
                if type(tensor) not in _ORDINARY or tensor.is_meta or tensor.is_neg():
                    return op(*arguments)
                needs_gradient = needs_gradient or tensor.requires_grad
        return (differentiable if needs_gradient and torch.is_grad_enabled() else kernel)(*arguments)

    return call


class Operations(dict[torch.device, ModuleType]):
    """By device, the module that has a function for each operation: `reference`, `_cpu.kernels` or `_gpu.kernels`.

    Args:
        root: The package that holds those modules. It may have no `_cpu`.
    """

    def __init__(self, root: str) -> None:
        self.root = root

    def _choice(self, device: torch.device) -> tuple[str, str | None]:
        """The module's name, and why it is not a faster one."""
        if device.type == "cuda":
            problem = _gpu_problem(device)
            return "reference" if problem else "_gpu.kernels", problem
        if device.type != "cpu":
            detour = ", so most work goes through the CPU" if device.type == "mps" else ""
            return "reference", f"there are no kernels for {device.type} devices{detour}"
        if importlib.util.find_spec(f"{self.root}._cpu") is None:
            return "reference", None
        if native.library() is None:
            return "reference", "the package was installed without a C++ compiler (GCC or Clang)"
        return "_cpu.kernels", None

    def __missing__(self, device: torch.device) -> ModuleType:
        name, problem = self._choice(device)
        if problem:
            warn_slow(f"{DISTRIBUTION} uses its PyTorch references on {device.type}, since {problem}")
        return self.setdefault(device, importlib.import_module(f"{self.root}.{name}"))

    def describe(self, device: torch.device, tuned: Mapping[str, str | None]) -> dict[str, str]:
        """What runs each kind of operation, and why. `tuned` says that of a GPU with NVRTC, or is None for Triton."""
        name, problem = self._choice(device)
        if name == "_gpu.kernels":
            instead = (problem := nvrtc.problem(device)) and f"Triton: {problem}"
            return {kind: instead or text if text else "Triton: the GPU's usual path" for kind, text in tuned.items()}
        if name == "_cpu.kernels":
            why = "QKIT_CPU_BUILD names it" if os.environ.get("QKIT_CPU_BUILD") else "the best that this processor runs"
            return dict.fromkeys(tuned, f"C++, {native.chosen_build()}: {why}")
        return dict.fromkeys(tuned, f"PyTorch, slowly: {problem}" if problem else "PyTorch: the kernels are for GPUs")

    def define(
        self,
        name: str,
        schema: str,
        fake: Function,
        backward: Function | None = None,
        keep: Function | None = None,
        *,
        run: Function | None = None,
        shortcut: bool = False,
    ) -> Any:
        """Makes an op that runs on the device of its first argument. `custom_op` would add much to each eager call.

        Args:
            backward, keep: The gradient and its `setup_context`, as for `torch.library.register_autograd`.
            run: Takes the device's module and the op's arguments. By default, that module's function `name` is called.
            shortcut: Skip the dispatcher where that changes nothing. Arguments must then have the schema's very types.
        """
        on = run or (lambda kernels, *arguments: getattr(kernels, name)(*arguments))

        def kernel(*arguments: Any) -> Any:
            kernels = self[device := arguments[0].device]
            if arguments[0].is_mps and "!" not in schema:  # it lacks float64, float8 and many integer operations
                results = kernel(*tree_map_only(Tensor, Tensor.cpu, arguments))
                return tree_map_only(Tensor, lambda result: result.to(device), results)
            if not (any_autocast() and torch.is_autocast_enabled(kind := device.type)):
                return on(kernels, *arguments)
            torch.set_autocast_enabled(kind, False)  # it would lower the precision of the products inside
            try:
                return on(kernels, *arguments)
            finally:
                torch.set_autocast_enabled(kind, True)

        qualified = f"{PACKAGE}::{name}"
        torch.library.define(qualified, schema, tags=(torch.Tag.pt2_compliant_tag,))
        torch.library.impl(qualified, "default", kernel)
        torch.library.register_fake(qualified, fake)
        if backward:
            torch.library.register_autograd(qualified, backward, setup_context=keep)
        op = getattr(getattr(torch.ops, PACKAGE), name).default
        return _with_shortcut(op, kernel, schema, backward, keep) if shortcut else op
