"""The activation between an MLP's two products, as one op for inference. `reference` defines it."""

from torch import Tensor, float64

from .._runtime.ops import Operations
from . import reference
from .reference import GELU, SWIGLU, Activation

__all__ = ["GELU", "SWIGLU", "Activation", "gate", "reference"]

_gate = Operations(__package__).define(
    "gate",
    "(Tensor x, bool interleaved, bool gelu, float alpha, float limit) -> Tensor",
    lambda x, *_: x.new_empty(*x.shape[:-1], x.shape[-1] // 2),
    run=lambda kernels, x, *how: (reference if x.dtype == float64 else kernels).gate(x, Activation(*how)).contiguous(),
    shortcut=True,
)


def gate(x: Tensor, activation: Activation = SWIGLU) -> Tensor:
    return _gate(x, *activation)
