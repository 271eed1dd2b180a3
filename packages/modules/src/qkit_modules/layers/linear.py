"""A linear layer over any weight format."""

from __future__ import annotations

from collections.abc import Mapping
from typing import ClassVar, Self

from torch import Tensor, nn

from ..formats import WeightFormat
from .packed import PackedModule, autocast


class QuantizedLinear(PackedModule):
    """y = x Wᵀ + bias with W kept packed.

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
        self._hold("", format, tensors, bias)

    @classmethod
    def from_packed(cls, format: WeightFormat, tensors: Mapping[str, Tensor], bias: Tensor | None = None) -> Self:
        """The constructor above, for subclasses whose own takes other arguments."""
        return cls(format, tensors, bias)

    @property
    def is_plain(self) -> bool:
        """Whether a call is the format's product with the tensors held, so that a caller may make that itself."""
        kind = type(self)
        return kind.forward is QuantizedLinear.forward and kind._product is QuantizedLinear._product

    def forward(self, x: Tensor) -> Tensor:
        return self._product(autocast(x))

    def _product(self, x: Tensor) -> Tensor:
        return self.format.matmul(x, self.tensors(), self.bias)

    def dequantize(self) -> Tensor:
        """The dense float32 weight [out_features, in_features]."""
        return self.format.dequantize(self.tensors())

    def extra_repr(self) -> str:
        bits = 8 * self.format.nbytes / (self.in_features * self.out_features)
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}, {bits=:.2f}"


def linear_for(format: WeightFormat, tensors: Mapping[str, Tensor], bias: Tensor | None) -> QuantizedLinear:
    """A layer of the class that serves this format, or else a plain QuantizedLinear."""
    classes = QuantizedLinear.__subclasses__()
    classes += [grandchild for child in classes for grandchild in child.__subclasses__()]
    serving = (cls for cls in classes if isinstance(format, vars(cls).get("serves") or ()))
    return next(serving, QuantizedLinear).from_packed(format, tensors, bias)
