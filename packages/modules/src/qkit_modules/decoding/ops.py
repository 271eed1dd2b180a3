"""The steps between a block's products, as ops for inference. `reference` defines what each computes."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from .._runtime.ops import Operations
from . import reference, storage
from .parts import Attention, Cache, DeltaRule, Latent

OPS = Operations(__package__)
_FEW_ROWS = 4  # of a router's product. More are faster in cuBLAS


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


def _run_latent(kernels: ModuleType, absorbed: Tensor, q: Tensor, kv: Tensor, states: Tensor, *rest: Any) -> Tensor:
    return _for(kernels, q).attend_latent(absorbed, q, kv, Latent(*rest[5:]), states, Cache([], *rest[:5])).contiguous()


def _run_delta_rule(kernels: ModuleType, wide: Tensor, narrow: Tensor, states: Tensor, *rest: Any) -> Tensor:
    return _for(kernels, wide).delta_rule(wide, narrow, DeltaRule(*rest[5:]), states, Cache([], *rest[:5])).contiguous()


_CACHE = "Tensor(a!) states, Tensor angles, Tensor slots, Tensor filled, Tensor padding, Tensor(b!) arrivals"
_add_norm = OPS.define(
    "add_norm",
    "(Tensor x, Tensor? residual, float alpha, Tensor weight, float eps) -> Tensor[]",
    lambda x, residual, *_: [x.new_empty(x.shape) for _ in range(1 if residual is None else 2)],
    run=_run_add_norm,
    shortcut=True,
)
_logits = OPS.define(
    "logits",
    "(Tensor x, Tensor weight, Tensor? bias) -> Tensor",
    lambda x, weight, _: weight.new_empty(*x.shape[:-1], weight.shape[0]),
    run=lambda kernels, x, weight, bias: _for(kernels, weight).logits(x, weight, bias),
    shortcut=True,
)
_attend = OPS.define(
    "attend",
    f"(Tensor qkv, {_CACHE}, int heads, int kv_heads, int width, float scale, int window, Tensor? sinks, "
    "Tensor? q_norm, Tensor? k_norm, float eps, int? rotated, int table, bool paired, bool gated, bool norms_values, "
    "bool keys_as_values, int? shares, int bits, Tensor? balance) -> Tensor",
    lambda qkv, *rest: qkv.new_empty(*qkv.shape[:2], rest[6] * rest[8]),
    run=_run_attend,
    shortcut=True,
)
_attend_latent = OPS.define(
    "attend_latent",
    f"(Tensor absorbed, Tensor q, Tensor kv, {_CACHE}, Tensor norm, float eps, float scale, int rotated, bool paired) "
    "-> Tensor",
    lambda absorbed, *_: absorbed.new_empty(absorbed.shape),
    run=_run_latent,
    shortcut=True,
)
_delta_rule = OPS.define(
    "delta_rule",
    f"(Tensor wide, Tensor narrow, {_CACHE}, Tensor order, Tensor taps, Tensor rates, Tensor step_bias, Tensor norm, "
    "float eps, int key_heads, int key_width) -> Tensor",
    lambda wide, *rest: wide.new_empty(*wide.shape[:2], len(rest[9]) * len(rest[11])),
    run=_run_delta_rule,
    shortcut=True,
)


def add_norm(
    x: Tensor, residual: Tensor | None, alpha: float, weight: Tensor | None, eps: float
) -> tuple[Tensor, Tensor]:
    """With no weight there is no norm."""
    if weight is None:
        return (total := x if residual is None else residual.add(x, alpha=alpha)), total
    normed, *sums = _add_norm(x, residual, alpha, weight, eps)
    return normed, sums[0] if sums else x


def norm(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    return add_norm(x, None, 1.0, weight, eps)[0]


def logits(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    is_few = x.shape[:-1].numel() <= _FEW_ROWS and x.shape[-1] == weight.shape[1] and weight.is_contiguous()
    return (_logits if is_few else reference.logits)(x, weight, bias)


def attend(qkv: Tensor, attention: Attention, states: Tensor, cache: Cache) -> Tensor:
    """More tokens than a ring has room for go through a larger one, which lasts for this call."""
    (batch, tokens, _), places, past = qkv.shape, states.shape[3], attention.window - 1
    if places >= min(past + tokens, len(cache.angles)):
        return _attend(qkv, states, *cache[1:], *attention)
    shape, dtype = storage.layout(attention, batch, past + tokens, states.dtype)
    wide, rows = states.new_empty(shape, dtype=dtype), torch.arange(batch, dtype=torch.int32, device=qkv.device)
    positions = cache.filled[:, None] + torch.arange(-past, tokens, device=qkv.device)
    storage.move(states, cache.slots, wide, rows, positions[:, :past])
    out = _attend(qkv, wide, *cache._replace(slots=rows)[1:], *attention)
    storage.move(wide, rows, states, cache.slots, positions[:, -places:])
    return out


def attend_latent(absorbed: Tensor, q: Tensor, kv: Tensor, latent: Latent, states: Tensor, cache: Cache) -> Tensor:
    return _attend_latent(absorbed, q, kv, states, *cache[1:], *latent)


def delta_rule(wide: Tensor, narrow: Tensor, rule: DeltaRule, states: Tensor, cache: Cache) -> Tensor:
    return _delta_rule(wide, narrow, states, *cache[1:], *rule)
