"""Optimizer steps on one tensor, as functions."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from . import _step
from ._checks import FLOATS, check_int, check_tensor
from ._ops import OPS
from ._rules import RULES, Batch, Settings, Slots
from ._runtime.checks import check_choice


def _run_update(kernels: ModuleType, *arguments: Any) -> None:
    *tensors, qmap1, qmap2, unorm_vec, lr, step, name, numbers, skip_zeros, seed = arguments
    check_choice("optimizer_name", name, RULES)
    check_int("step", step, 1)
    _step.check_lr(lr)
    settings = Settings(*numbers)
    settings.check(name)
    p, _, _, _, absmax1, absmax2 = tensors
    seeds = None if seed is None else [_step.seed_of(step, seed)]
    slots = Slots._make([*(None if tensor is None else [tensor] for tensor in tensors), seeds])
    contiguous = _step.check_slots(RULES[name], slots)
    for label, table, scales, kind in ("qmap1", qmap1, absmax1, "signed"), ("qmap2", qmap2, absmax2, "unsigned"):
        if scales is not None or table is not None:
            _step.check_table(label, table, kind)
    if unorm_vec is not None:
        check_tensor("unorm_vec", unorm_vec, (torch.float32,), p.device, count=1)
    if seed is not None and p.dtype != torch.bfloat16:
        raise ValueError(f"rounding_seed needs a bfloat16 parameter, got {p.dtype}")
    batch = Batch(RULES[name], settings.coefficients(name, step), lr, skip_zeros, slots)
    squares = _step.run(batch, contiguous, settings.max_unorm)
    if unorm_vec is not None and squares is not None:
        unorm_vec.copy_(squares[:, 1].sum())
    torch.autograd.graph.increment_version([tensor for tensor in (p, *tensors[2:]) if tensor is not None])


update = OPS.define(
    "update",
    "(Tensor(a!) p, Tensor g, Tensor(b!) state1, Tensor(c!)? state2, Tensor(d!)? absmax1, Tensor(e!)? absmax2, "
    "Tensor? qmap1, Tensor? qmap2, Tensor(f!)? unorm_vec, Tensor lr, SymInt step, str name, float[] settings, "
    "bool skip_zeros, int? seed) -> ()",
    lambda *arguments: None,
    run=_run_update,
)


def _update(p: Tensor, g: Tensor, *others: Tensor | None, lr: float | Tensor, rest: tuple[Any, ...]) -> None:
    check_tensor("p", p, FLOATS)
    check_tensor("g", g, FLOATS)
    check_tensor("state1", others[0], (torch.float32 if others[4] is None else torch.uint8,))
    with torch.no_grad():  # as a tensor, a changing rate does not make torch.compile start again
        rate = lr if isinstance(lr, Tensor) else torch.ones((), dtype=torch.float64, device="cpu") * lr
        update(p, g, *others, rate, *rest)


def optimizer_update_32bit(
    optimizer_name: str,
    g: Tensor,
    p: Tensor,
    state1: Tensor,
    beta1: float,
    eps: float,
    step: int,
    lr: float | Tensor,
    state2: Tensor | None = None,
    beta2: float = 0.0,
    beta3: float = 0.0,
    alpha: float = 0.0,
    weight_decay: float = 0.0,
    gnorm_scale: float = 1.0,
    unorm_vec: Tensor | None = None,
    max_unorm: float = 0.0,
    skip_zeros: bool = False,
    *,
    rounding_seed: int | None = None,
) -> None:
    """One step, in place, on p and its float32 states. `step` counts from 1, and g is left as it is.

    `optimizer_name` is "adam", "lamb", "ademamix", "momentum", "lars", "lion", "rmsprop" or "adagrad". For "momentum"
    and "lars", `beta2` is the dampening. With `max_unorm`, `unorm_vec` receives the squared norm that was clipped.
    `rounding_seed` rounds a bfloat16 p stochastically: give each tensor its own, and keep it from step to step.
    """
    settings = [beta1, beta2, beta3, alpha, eps, weight_decay, gnorm_scale, max_unorm]
    rest = step, optimizer_name, settings, skip_zeros, rounding_seed
    _update(p, g, state1, state2, None, None, None, None, unorm_vec, lr=lr, rest=rest)


def optimizer_update_8bit_blockwise(
    optimizer_name: str,
    g: Tensor,
    p: Tensor,
    state1: Tensor,
    state2: Tensor | None,
    beta1: float,
    beta2: float,
    beta3: float,
    alpha: float,
    eps: float,
    step: int,
    lr: float | Tensor,
    qmap1: Tensor,
    qmap2: Tensor | None,
    absmax1: Tensor,
    absmax2: Tensor | None,
    weight_decay: float = 0.0,
    gnorm_scale: float = 1.0,
    skip_zeros: bool = False,
    *,
    max_unorm: float = 0.0,
    rounding_seed: int | None = None,
) -> None:
    """`optimizer_update_32bit` for uint8 states, with a scale in `absmax1` and `absmax2` for each 256 values.

    `qmap1` and `qmap2` must be the signed and the unsigned `create_dynamic_map`. Fresh states and scales are zeros.
    """
    check_tensor("qmap1", qmap1, (torch.float32,))
    check_tensor("absmax1", absmax1, (torch.float32,))
    settings = [beta1, beta2, beta3, alpha, eps, weight_decay, gnorm_scale, max_unorm]
    rest = step, optimizer_name, settings, skip_zeros, rounding_seed
    _update(p, g, state1, state2, absmax1, absmax2, qmap1, qmap2, None, lr=lr, rest=rest)
