"""A linear layer over any weight format."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from ..formats import WeightFormat


def mismatch(name: str, tensor: Tensor | None, expected: Tensor) -> str | None:
    """Why `tensor` cannot stand where `expected` does, if so. Any float dtype may stand for another."""
    if tensor is None:
        return f"{name} is missing"
    if tensor.shape != expected.shape:
        return f"{name} must have shape {list(expected.shape)}, got {list(tensor.shape)}"
    if not (tensor.is_floating_point() if expected.is_floating_point() else tensor.dtype == expected.dtype):
        return (
            f"{name} must be {'a float tensor' if expected.is_floating_point() else expected.dtype}, got {tensor.dtype}"
        )
    return None


class QuantizedLinear(nn.Module):
    """y = x Wᵀ + bias with W kept packed. Float tensors become parameters of its own, integer ones buffers.

    Args:
        format: How W is stored.
        tensors: The tensors that `format.stored()` describes; pass those themselves for an empty layer.
        bias: [out_features], or None.
    """

    # A subclass that names a format's class here is the layer that checkpoints in that format get.
    serves: ClassVar[type[WeightFormat] | None] = None
    weight: Tensor
    bias: nn.Parameter | None

    def __init__(self, format: WeightFormat, tensors: Mapping[str, Tensor], bias: Tensor | None = None) -> None:
        super().__init__()
        self.format = format
        self.out_features, self.in_features = format.shape
        expected, given = format.stored(), dict(tensors)
        self._stored = tuple(expected)
        if unknown := given.keys() - expected.keys():
            raise ValueError(f"tensors must be {', '.join(expected)}, got also {', '.join(sorted(unknown))}")
        if bias is None:
            self.register_parameter("bias", None)
        else:
            expected["bias"], given["bias"] = torch.empty(self.out_features, device="meta"), bias
        for name, model in expected.items():
            if problem := mismatch(name, given.get(name), model):
                raise ValueError(problem)
            if model.is_floating_point():  # copied, so that training one layer cannot change another
                self.register_parameter(name, nn.Parameter(given[name].detach().clone()))
            else:
                self.register_buffer(name, given[name])
        for name, constant in format.constants().items():
            self.register_buffer(name, constant.to(self.weight.device))

    def tensors(self) -> dict[str, Tensor]:
        """The format's tensors as they are now."""
        return {name: getattr(self, name) for name in self._stored}

    def forward(self, x: Tensor) -> Tensor:
        device = x.device.type
        if device != "meta" and torch.is_autocast_enabled(device) and x.dtype == torch.float32:
            x = x.to(torch.get_autocast_dtype(device))
        return self._product(x)

    def _product(self, x: Tensor) -> Tensor:
        return self.format.matmul(x, self.tensors(), self.bias)

    def dequantize(self) -> Tensor:
        """The dense float32 weight [out_features, in_features]."""
        return self.format.dequantize(self.tensors())

    def extra_repr(self) -> str:
        bits = 8 * self.format.nbytes / (self.in_features * self.out_features)
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}, {bits=:.2f}"

    def _load_from_state_dict(self, state_dict: Mapping[str, Any], prefix: str, *rest: Any) -> None:
        # Bits of another code or sharding can have the right shape; loading them would give wrong numbers in silence.
        errors = [
            f"{prefix}{name} must be {constant.tolist()} for this layer's format, got {found.tolist()}"
            for name, constant in self.format.constants().items()
            if (found := state_dict.get(prefix + name)) is not None
            and not found.is_meta
            and found.tolist() != constant.tolist()
        ]
        if errors:
            rest[-1].extend(errors)
        else:
            super()._load_from_state_dict(state_dict, prefix, *rest)


def linear_for(format: WeightFormat, tensors: Mapping[str, Tensor], bias: Tensor | None) -> QuantizedLinear:
    """A layer of the class that serves this format, or else a plain QuantizedLinear."""
    serving = (cls for cls in QuantizedLinear.__subclasses__() if cls.serves is type(format))
    return next(serving, QuantizedLinear)(format, tensors, bias)
