"""The interface between a weight format and everything above it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from torch import Tensor

EFFORTS = ("fast", "best")
FORMATS: dict[str, type[WeightFormat]] = {}


@dataclass(frozen=True)
class QuantizedWeight:
    """A matrix in some format.

    Attributes:
        error: The squared error of the layer's outputs, as a share of their squared size.
        note: Anything about this layer that the user should be told.
    """

    format: WeightFormat
    tensors: dict[str, Tensor]
    error: float
    note: str | None = None


class WeightFormat(ABC):
    """How one matrix is stored: a frozen, hashable value that holds no tensor.

    The packed data is the tensor named "weight". Its shape differs from the dense one, which makes a transformers
    that does not know qkit refuse the checkpoint, where any other name would load random weights with a warning.
    """

    name: ClassVar[str]

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            FORMATS[cls.name] = cls

    @property
    @abstractmethod
    def shape(self) -> tuple[int, int]:
        """(out_features, in_features)."""

    @classmethod
    @abstractmethod
    def plan(cls, shape: tuple[int, int], bits: float, effort: str) -> Self:
        """The format that a matrix of this shape would get. Raises ValueError for settings it does not have."""

    @abstractmethod
    def quantize(self, weight: Tensor, hessian: Tensor | None, seed: int = 0) -> QuantizedWeight:
        """Packs `weight`. `hessian` is the mean of x xᵀ over its inputs; a bad one must not raise."""

    @abstractmethod
    def stored(self) -> dict[str, Tensor]:
        """The format's tensors on the meta device. A float tensor may be stored in any float dtype."""

    def constants(self) -> dict[str, Tensor]:
        """Small integer tensors that repeat the settings, so that a state dict of other settings is noticed."""
        return {}

    @abstractmethod
    def matmul(self, x: Tensor, tensors: Mapping[str, Tensor], bias: Tensor | None) -> Tensor:
        """x Wᵀ + bias in the dtype of x, from the packed data."""

    @abstractmethod
    def dequantize(self, tensors: Mapping[str, Tensor]) -> Tensor:
        """W in float32."""

    @abstractmethod
    def to_dict(self) -> dict[str, Any]:
        """A JSON object for the checkpoint's config."""

    @classmethod
    @abstractmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Self:
        """The inverse of `to_dict`. Raises ValueError or TypeError for anything else."""

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in (self.stored() | self.constants()).values())
