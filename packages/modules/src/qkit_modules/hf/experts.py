"""transformers' stacked experts, known by the attributes that its experts interface gives every model's."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..formats import Gate, QuantizedWeight
from ..layers import Experts
from ..layers.moe import Activation


def is_experts(module: object) -> bool:
    return all(hasattr(module, name) for name in ("has_gate", "has_bias", "is_transposed", "_apply_gate", "down_proj"))


def stack_names(module: Any) -> tuple[str, str]:
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def dense_stack(module: Any, name: str) -> Tensor:
    """[experts, out_features, in_features]."""
    return getattr(module, name).mT if module.is_transposed else getattr(module, name)


def biases(module: Any) -> list[Any]:
    return [getattr(module, f"{name}_bias") if module.has_bias else None for name in stack_names(module)]


def is_packable(module: Any) -> bool:
    """Whether it is two products round an activation, and no more."""
    known = {name + suffix for name in stack_names(module) for suffix in ("", "_bias" * module.has_bias)}
    return module.state_dict().keys() == known and not getattr(module, "has_post_expert_norm", False)


class _OwnGate:
    """A model's own activation, on a copy of its module that has no weights."""

    def __init__(self, module: Any) -> None:
        self.module = copy.copy(module)
        self.module._parameters, self.module._forward_pre_hooks = {}, {}

    def __call__(self, z: Tensor) -> Tensor:
        return self.module._apply_gate(z) if self.module.has_gate else self.module.act_fn(z)


def activation_of(module: Any) -> Activation:
    """A `Gate` if one computes the same, so that kernels can fuse it."""
    original, alpha, limit = _OwnGate(module), getattr(module, "alpha", None), getattr(module, "limit", None)
    width, generator = dense_stack(module, stack_names(module)[0]).shape[1], torch.Generator().manual_seed(0)
    sizes = torch.tensor([[0.3], [3], [30], [3000]], dtype=torch.float64, device="cpu")
    probe = sizes * torch.randn(4, width, generator=generator, dtype=torch.float64, device="cpu")
    gates = [Gate()]
    if all(isinstance(number, int | float | None) for number in (alpha, limit)) and (limit is None or limit > 0):
        gates += [Gate("swiglu", alpha, limit), Gate("gpt-oss", alpha, limit)]
    return next(
        (gate for gate in gates if module.has_gate and torch.allclose(gate(probe), original(probe.clone()))), original
    )


def packed_experts(module: Any, stacks: Mapping[str, QuantizedWeight]) -> nn.Module:
    up, down = (stacks[name] for name in stack_names(module))
    return Experts(up, down, activation_of(module), *biases(module))
