"""The steps between a block's products, as ops for inference. `reference` defines what each computes."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from .._runtime.ops import Operations
from . import reference
from .parts import Attention, Cache

OPS = Operations(__package__)


def has_kernels(device: torch.device) -> bool:
    return OPS[device] is not reference


def _for(kernels: ModuleType, x: Tensor) -> ModuleType:
    return reference if x.dtype == torch.float64 else kernels


def _run_add_norm(kernels: ModuleType, x: Tensor, residual: Tensor | None, *rest: Any) -> list[Tensor]:
    """With no residual the sum is x, which an op may not return."""
    normed, total = _for(kernels, x).add_norm(x, residual, *rest)
    return [normed.contiguous()] if residual is None else [normed.contiguous(), total.contiguous()]


def _run_attend(kernels: ModuleType, qkv: Tensor, states: Tensor, *rest: Any) -> Tensor:
    return _for(kernels, qkv).attend(qkv, Attention(*rest[5:]), states, Cache([], *rest[:5])).contiguous()


_add_norm = OPS.define(
    "add_norm",
    "(Tensor x, Tensor? residual, float alpha, Tensor weight, float eps) -> Tensor[]",
    lambda x, residual, *_: [x.new_empty(x.shape) for _ in range(1 if residual is None else 2)],
    run=_run_add_norm,
    shortcut=True,
)
gate = OPS.define(
    "gate",
    "(Tensor x) -> Tensor",
    lambda x: x.new_empty(*x.shape[:-1], x.shape[-1] // 2),
    run=lambda kernels, x: _for(kernels, x).gate(x).contiguous(),
    shortcut=True,
)
_attend = OPS.define(
    "attend",
    "(Tensor qkv, Tensor(a!) states, Tensor angles, Tensor slots, Tensor filled, Tensor padding, Tensor(b!) arrivals, "
    "int heads, int kv_heads, int width, float scale, int window, Tensor? sinks, Tensor? q_norm, Tensor? k_norm, "
    "float eps) -> Tensor",
    lambda qkv, *rest: qkv.new_empty(*qkv.shape[:2], rest[6] * rest[8]),
    run=_run_attend,
    shortcut=True,
)


def add_norm(x: Tensor, residual: Tensor | None, alpha: float, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    normed, *total = _add_norm(x, residual, alpha, weight, eps)
    return normed, total[0] if total else x


def attend(qkv: Tensor, attention: Attention, states: Tensor, cache: Cache) -> Tensor:
    return _attend(qkv, states, *cache[1:], *attention)
