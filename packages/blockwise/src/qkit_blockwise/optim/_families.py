"""The nine optimizers: their arguments, and how these become a rule's settings.

After its own arguments each takes `optim_bits` (8 or 32), `min_8bit_size` (smaller tensors keep 32-bit state),
`skip_zeros` (an element whose gradient is 0 stays as it is) and `stochastic_rounding` (of bfloat16 parameters).
A group may set any of them. `is_paged` is accepted for compatibility: state is always in ordinary device memory.
"""

import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from .._rules import Settings
from ._base import Group, LowBitOptimizer

_NO_SLOW_AVERAGE = {"alpha": 0.0, "t_alpha": None, "t_beta3": None}  # bitsandbytes reads these from Adam's groups


class Adam(LowBitOptimizer):
    """Adam. Its weight decay is decoupled, as in AdamW."""

    _name = "adam"

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        is_paged: bool = False,
        **options: Any,
    ) -> None:
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "amsgrad": amsgrad,
        } | _NO_SLOW_AVERAGE
        super().__init__(params, defaults, **options)


class AdamW(Adam):
    """Adam with a weight decay of 0.01 by default."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad, **options)


class AdEMAMix(LowBitOptimizer):
    """Adam plus `alpha` times a slow average. `alpha` and the third beta warm up over `t_alpha` and `t_beta3` steps."""

    _name = "ademamix"
    _beta_count = 3

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float, float] = (0.9, 0.999, 0.9999),
        alpha: float = 5.0,
        t_alpha: int | None = None,
        t_beta3: int | None = None,
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        *,
        is_paged: bool = False,
        **options: Any,
    ) -> None:
        defaults: Group = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        defaults |= {"alpha": alpha, "t_alpha": t_alpha, "t_beta3": t_beta3}
        super().__init__(params, defaults, **options)

    def _settings(self, group: Mapping[str, Any], step: int) -> Settings:
        (beta1, _, beta3), alpha = group["betas"], group["alpha"]
        if group["t_alpha"]:
            alpha *= min(1, step / group["t_alpha"])
        if group["t_beta3"] and step < group["t_beta3"] and beta3:
            r = step / group["t_beta3"]  # the half-life grows linearly
            beta3 = min(beta3, math.exp(1 / ((1 - r) / math.log(beta1 or 1e-300) + r / math.log(beta3))))
        return super()._settings(group, step)._replace(beta3=beta3, alpha=alpha)


class LAMB(LowBitOptimizer):
    """Adam whose direction is clipped to `max_unorm` times the parameter's norm. It is not the paper's trust ratio."""

    _name = "lamb"

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        adam_w_mode: bool = True,
        *,
        max_unorm: float = 1.0,
        **options: Any,
    ) -> None:
        defaults: Group = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, "amsgrad": amsgrad}
        defaults |= {"bias_correction": bias_correction, "adam_w_mode": adam_w_mode} | _NO_SLOW_AVERAGE
        super().__init__(params, defaults, max_unorm=max_unorm, **options)


class SGD(LowBitOptimizer):
    """Gradient descent with momentum, as in `torch.optim.SGD`."""

    _name = "momentum"
    _beta_names = ("momentum", "dampening")

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        **options: Any,
    ) -> None:
        defaults = {
            "lr": lr,
            "betas": (momentum, dampening),
            "eps": 0.0,
            "weight_decay": weight_decay,
            "nesterov": nesterov,
        }
        super().__init__(params, defaults, **options)


class LARS(SGD):
    """SGD whose direction is clipped to `max_unorm` times the parameter's norm. It is not the paper's trust ratio."""

    _name = "lars"

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        max_unorm: float = 0.02,
        **options: Any,
    ) -> None:
        super().__init__(params, lr, momentum, dampening, weight_decay, nesterov, max_unorm=max_unorm, **options)


class Lion(LowBitOptimizer):
    """Steps by the sign of a blend of momentum and gradient, with decoupled weight decay."""

    _name = "lion"

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-4,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0,
        *,
        is_paged: bool = False,
        **options: Any,
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "eps": 0.0, "weight_decay": weight_decay}
        super().__init__(params, defaults, **options)


class RMSprop(LowBitOptimizer):
    """As `torch.optim.RMSprop`, but `momentum` and `centered` are refused: the stored state has no room for them."""

    _name = "rmsprop"
    _beta_names = ("alpha", "momentum")

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        **options: Any,
    ) -> None:
        defaults = {
            "lr": lr,
            "betas": (alpha, momentum),
            "eps": eps,
            "weight_decay": weight_decay,
            "centered": centered,
        }
        super().__init__(params, defaults, **options)

    def _settings(self, group: Mapping[str, Any], step: int) -> Settings:
        if group["betas"][1]:
            raise ValueError(f"momentum must be 0, since it is not implemented, got {group['betas'][1]!r}")
        return super()._settings(group, step)


class Adagrad(LowBitOptimizer):
    """As `torch.optim.Adagrad`."""

    _name = "adagrad"

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        **options: Any,
    ) -> None:
        defaults = {"lr": lr, "betas": (0.0, 0.0), "eps": eps, "weight_decay": weight_decay}
        defaults |= {"lr_decay": lr_decay, "initial_accumulator_value": initial_accumulator_value}
        super().__init__(params, defaults, **options)

    def _lr(self, group: Mapping[str, Any], step: int) -> float | Tensor:
        return group["lr"] / (1 + (step - 1) * group["lr_decay"])
