"""The ways in which transformers' models hold their experts.

Most use its experts interface, and are known by the attributes that it gives them. Llama 4's are called otherwise, but
compute the same. Both kinds run on the grouped kernels. Any other module of experts keeps its own code.
"""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..formats import Gate, QuantizedWeight
from ..layers import Experts, PackedModule
from ..layers.moe import Activation
from ..layers.stacks import PACKED, decoded_on_use


def _is_batched(module: object) -> bool:
    return type(module).__name__ == "Llama4TextExperts"


def _has_gate(module: Any) -> bool:
    return _is_batched(module) or module.has_gate


def _usual_names(module: Any) -> tuple[str, str]:
    return "gate_up_proj" if _has_gate(module) else "up_proj", "down_proj"


def is_experts(module: Any) -> bool:
    """Whether it is two dense products round an activation, and then at most a norm."""
    if isinstance(module, PackedModule):
        return False
    if not all(hasattr(module, name) for name in ("has_gate", "has_bias", "is_transposed", "_apply_gate", "down_proj")):
        return _is_batched(module)
    known = {name + suffix for name in _usual_names(module) for suffix in ("", "_bias" * module.has_bias)}
    return {key for key in module.state_dict() if not key.startswith("post_expert_norm.")} == known


def _count(module: Any, parameter: Tensor) -> int:
    """Of the experts in a parameter. DBRX keeps its matrices one below another."""
    return len(parameter) if parameter.dim() == 3 else getattr(module, "moe_num_experts", 0) * (parameter.dim() == 2)


def stack_names(module: Any) -> tuple[str, ...]:
    """The parts that it has once it is packed; none if it holds no dense experts."""
    if is_experts(module):
        return _usual_names(module)
    if "Expert" not in type(module).__name__ or isinstance(module, PackedModule):
        return ()
    return tuple(PACKED + name for name, p in module.named_parameters(recurse=False) if _count(module, p) > 1)


def parameter_name(name: str) -> str:
    """Of the dense parameter that a part, or a stack's full name, stands for."""
    owner, dot, part = name.rpartition(".")
    return owner + dot + part.removeprefix(PACKED)


def is_transposed(module: Any) -> bool:
    return is_experts(module) and (_is_batched(module) or module.is_transposed)


def dense_stack(module: Any, part: str) -> Tensor:
    """[experts, out_features, in_features], as far as that is known."""
    stack = getattr(module, parameter_name(part))
    stack = stack.view(_count(module, stack), -1, stack.shape[-1])
    return stack.mT if is_transposed(module) else stack


def as_parameter(module: Any, part: str, stack: Tensor) -> Tensor:
    """The inverse of `dense_stack`."""
    return (stack.mT if is_transposed(module) else stack).reshape(getattr(module, parameter_name(part)).shape)


def biases(module: Any) -> list[Any]:
    return [getattr(module, f"{name}_bias", None) for name in _usual_names(module)]


def _choices(x: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """Llama 4 gives every expert every token, times the router's score. For most of them that is zero."""
    ids = torch.arange(len(x), device=x.device) // max(len(x) // experts, 1)
    return x, ids.where(x.any(-1), experts)[:, None], x.new_ones(len(x), 1)


def routed_inputs(module: Any, *inputs: Tensor) -> tuple[Tensor, ...]:
    """From the arguments of a call: the tokens, their experts, and those experts' weights."""
    return _choices(inputs[0], module.num_experts) if _is_batched(module) else inputs


class BatchedExperts(Experts):
    def forward(self, hidden_states: Tensor) -> Tensor:  # type: ignore[override]
        return super().forward(*_choices(hidden_states, self.num_experts))


class NormedExperts(Experts):
    """Each expert's result passes a norm before it is weighed."""

    post_expert_norm: nn.Module
    apply_norm: Any  # the model's own method

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        rows, ids = hidden_states.repeat_interleave(top_k_index.shape[1], 0), top_k_index.reshape(-1, 1)
        y = super().forward(rows, ids, rows.new_ones(ids.shape))
        y = self.apply_norm(self, y, ids.flatten().clamp(max=self.num_experts - 1)).unflatten(0, top_k_index.shape)
        return (y * top_k_weights[..., None]).sum(1).to(hidden_states.dtype)


class _OwnGate:
    """A model's own activation, on a copy of its module that has no weights."""

    def __init__(self, module: Any) -> None:
        self.module = copy.copy(module)
        self.module._parameters, self.module._forward_pre_hooks = {}, {}

    def __call__(self, z: Tensor) -> Tensor:
        if _is_batched(self.module):
            return self.module.act_fn(z[..., : z.shape[-1] // 2]) * z[..., z.shape[-1] // 2 :]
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
    alike = (gate for gate in gates if _has_gate(module) and torch.allclose(gate(probe), original(probe.clone())))
    return next(alike, original)


def packed_experts(module: Any, stacks: Mapping[str, QuantizedWeight]) -> nn.Module:
    if not is_experts(module):
        return decoded_on_use(module, stacks, len(dense_stack(module, stack_names(module)[0])))
    (up, down), is_normed = (
        (stacks[name] for name in stack_names(module)),
        getattr(module, "has_post_expert_norm", False),
    )
    kind = BatchedExperts if _is_batched(module) else NormedExperts if is_normed else Experts
    packed = kind(up, down, activation_of(module), *biases(module))
    packed.was_transposed, packed.is_transposed = is_transposed(module), getattr(module, "is_transposed", False)
    if is_normed:
        packed.post_expert_norm, packed.apply_norm = module.post_expert_norm, type(module)._apply_post_expert_norm
    return packed.train(module.training)
