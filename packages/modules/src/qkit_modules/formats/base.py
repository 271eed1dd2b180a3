"""The interface between a weight format and everything above it."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, ClassVar, Literal, NamedTuple, Self

import torch
from torch import Tensor

from .grouped import Gate, Rows

EFFORTS = ("fast", "best")
FORMATS: dict[str, type[WeightFormat]] = {}
Axis = Literal["outputs", "inputs", "experts"]


@dataclass(frozen=True)
class QuantizedWeight:
    """A matrix, or a stack of them, in some format.

    Attributes:
        error: The squared error of the layer's outputs, as a share of their squared size. Without a Hessian it is
            that of the weights, and it is NaN if they were quantized elsewhere.
        note: Anything about this layer that the user should be told.
    """

    format: WeightFormat
    tensors: dict[str, Tensor]
    error: float
    note: str | None = None

    def to(self, device: torch.device | str, copy: bool = False) -> Self:
        return replace(self, tensors={key: tensor.to(device, copy=copy) for key, tensor in self.tensors.items()})


class Cut(NamedTuple):
    """A tensor's parts are equal slices along `dim`, once it has been given `shape`, if there is one."""

    dim: int
    shape: tuple[int, ...] | None = None


class Split(NamedTuple):
    """How a matrix, or a stack of them, falls into equal parts with no weight changed.

    Attributes:
        whole: The format to quantize with. A matrix in any other cannot be split so.
        part: The format of each part.
        cuts: By the name of each tensor that is cut. Every part has the others whole.
        prepared: From the whole's stored tensors to those that are cut.
    """

    whole: WeightFormat
    part: WeightFormat
    cuts: Mapping[str, Cut]
    prepared: Callable[[Mapping[str, Tensor]], Mapping[str, Tensor]] = dict


class Operands(NamedTuple):
    """One linear layer: its format, and what that format's `matmul` takes after x."""

    format: WeightFormat
    tensors: Mapping[str, Tensor]
    bias: Tensor | None


class WeightFormat(ABC):
    """How one matrix is stored: a frozen, hashable value that holds no tensor.

    The packed data is the tensor named "weight". Its shape differs from the dense one, which makes a transformers
    that does not know qkit refuse the checkpoint, where any other name would load random weights with a warning.
    """

    name: ClassVar[str]
    usual_bits: ClassVar[float] = 4
    widths: ClassVar[Sequence[int]] = ()  # all that `plan` takes, if there is more than one
    codes: ClassVar[Sequence[str]] = ()  # what `plan` takes as `code`, if this very class says so. Jobs take the first
    calibrates: ClassVar[bool] = True  # whether `quantize` has a use for the Hessian
    stacks: ClassVar[bool] = False  # whether it has the methods for experts
    native_rows: ClassVar[float] = math.inf  # with more rows of x, `matmul` is faster than `cpu_product`
    frozen: ClassVar[tuple[str, ...]] = ()  # float tensors that neither train nor change their dtype
    reserved: ClassVar[Mapping[str, int]] = {}  # for integer tensors, a value that only damage would put there

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            FORMATS[cls.name] = cls

    @property
    def shape(self) -> tuple[int, int]:
        """(out_features, in_features). This and the next three suit a dataclass that starts with those two fields."""
        return self.out_features, self.in_features  # type: ignore[attr-defined]

    @classmethod
    def plan(cls, shape: tuple[int, int], bits: float, effort: str) -> Self:
        """The format that a matrix of this shape would get. Raises ValueError for settings it does not have."""
        if bits != cls.usual_bits:
            raise ValueError(f"bits must be {cls.usual_bits:g} for format {cls.name!r}, got {bits:g}")
        if effort not in EFFORTS:
            raise ValueError(f"effort must be one of {', '.join(EFFORTS)}, got {effort!r}")
        return cls(*shape)  # type: ignore[call-arg]

    def to_dict(self) -> dict[str, Any]:
        """The settings, as a JSON object for the checkpoint's config."""
        return asdict(self)  # type: ignore[call-overload]

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Self:
        """The inverse of `to_dict`. Raises ValueError or TypeError for anything else."""
        return cls(**data)

    @abstractmethod
    def quantize(self, weight: Tensor, hessian: Tensor | None, seed: int = 0) -> QuantizedWeight:
        """Packs `weight`. `hessian` is the mean of x xᵀ over its inputs; a bad one must not raise."""

    def quantize_weighted(
        self, sensitivity: Tensor, weight: Tensor, hessian: Tensor | None, seed: int = 0
    ) -> QuantizedWeight:
        """For a format that can use what errors in the outputs cost: the mean of g gᵀ there, or its diagonal."""
        return self.quantize(weight, hessian, seed)

    @property
    def weighs_outputs(self) -> bool:
        """Whether it can use the diagonal of a sensitivity at no cost in time, so that jobs give it at every effort."""
        return False

    @abstractmethod
    def stored(self) -> dict[str, Tensor]:
        """The format's tensors on the meta device. A float tensor that is not `frozen` may have any float dtype."""

    def constants(self) -> dict[str, Tensor]:
        """Small integer tensors that repeat the settings, so that a state dict of other settings is noticed."""
        return {}

    @abstractmethod
    def matmul(self, x: Tensor, tensors: Mapping[str, Tensor], bias: Tensor | None) -> Tensor:
        """x Wᵀ + bias in the dtype of x, from the packed data."""

    @abstractmethod
    def dequantize(self, tensors: Mapping[str, Tensor]) -> Tensor:
        """W in float32; or, given a stack's tensors, [experts, out, in]."""

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in (self.stored() | self.constants()).values())

    def arranged(self, tensors: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """The tensors as their device multiplies them fastest. Every method takes them in either form."""
        return tensors

    def as_stored(self, tensors: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """The inverse of `arranged`."""
        return tensors

    def split(self, axis: Axis, parts: int) -> Split:
        """How `parts` processes share a matrix's outputs or inputs, or a stack's experts. Raises ValueError if not."""
        raise ValueError(f"{type(self).__name__} cannot be split: quantize this layer in another format")

    # For layers that read one input, such as q, k and v. A format needs at most one of these two.

    def joined(self, others: Sequence[WeightFormat]) -> tuple[WeightFormat, Sequence[str]] | None:
        """The format of this matrix with the others under it, if concatenating the named tensors gives that.

        They are joined along their first axis, as `arranged`. Every other tensor must be the same in all.
        """
        return None

    def fused(self, layers: Sequence[Operands]) -> Callable[..., tuple[Tensor, Tensor]] | None:
        """For a format whose kernels can take in a norm or a gate: a function like `fused_trellis_linear` of x."""
        return None

    def cpu_product(self, tensors: Mapping[str, Tensor], bias: Tensor | None) -> Any:
        """The matrix, or the stack, as a `Product` for the decoder's C++ to call; or None, and it calls `matmul`."""
        return None

    # For embeddings.

    @property
    def looks_up(self) -> bool:
        """Whether it has `rows`. Its stored "weight" then has a row for each, since libraries count tokens by that."""
        return False

    @classmethod
    def plan_table(cls, shape: tuple[int, int], bits: float, effort: str) -> Self:
        """As `plan`, for a format that `looks_up`."""
        raise NotImplementedError(f"{cls.__name__} cannot look rows up")

    def rows(self, ids: Tensor, tensors: Mapping[str, Tensor]) -> Tensor:
        """W[ids] in float32, without decoding all of W."""
        raise NotImplementedError(f"{type(self).__name__} cannot look rows up")

    # For experts.

    def quantize_stack(self, weights: Tensor, hessians: Sequence[Tensor | None], seed: int = 0) -> QuantizedWeight:
        """Packs [experts, out, in]."""
        raise NotImplementedError(f"{type(self).__name__} cannot hold experts")

    def quantize_stack_weighted(
        self, sensitivities: Tensor, weights: Tensor, hessians: Sequence[Tensor | None], seed: int = 0
    ) -> QuantizedWeight:
        """With the diagonal of each expert's sensitivity, [experts, out]."""
        return self.quantize_stack(weights, hessians, seed)

    def for_gates_and_ups(self, experts: int) -> WeightFormat:
        """The format of a stack whose matrices are each a gate above an up, if that must be another."""
        return self

    def stored_stack(self, experts: int) -> dict[str, Tensor]:
        raise NotImplementedError(f"{type(self).__name__} cannot hold experts")

    def grouped_matmul(self, x: Tensor, tensors: Mapping[str, Tensor], bias: Tensor | None, rows: Rows) -> Tensor:
        """Each row times its own expert's matrix, plus that expert's bias. A row of no expert gives zeros."""
        raise NotImplementedError(f"{type(self).__name__} cannot hold experts")

    def gated_matmul(
        self, x: Tensor, tensors: Mapping[str, Tensor], bias: Tensor | None, rows: Rows, gate: Gate
    ) -> Tensor:
        """For a format whose kernel can apply the activation."""
        return gate(self.grouped_matmul(x, tensors, bias, rows))

    def after_gate(
        self, tensors: Mapping[str, Tensor], bias: Tensor | None, rows: Rows, gate: Gate
    ) -> Callable[[Tensor], Tensor] | None:
        """For a format whose kernel can apply the activation to its input: `grouped_matmul` of `gate(x)`."""
        return None

    # For subclasses to call.

    def rounded(self, tensors: dict[str, Tensor], weight: Tensor) -> QuantizedWeight:
        """The result for a format that rounds each weight alone."""
        dense = weight.detach().float()
        error = self.dequantize(tensors).sub_(dense).norm() / dense.norm().clamp(min=1e-30)
        return QuantizedWeight(self, tensors, error.item() ** 2)


def check_sizes(**sizes: object) -> None:
    for name, size in sizes.items():
        if type(size) is not int or size < 1:
            raise ValueError(f"{name} must be a positive integer, got {size!r}")


def part_shape(shape: tuple[int, int], axis: Axis, parts: int, block: tuple[int, int] = (1, 1)) -> tuple[int, int]:
    """The shape of a part's matrices, for a format that stores blocks of this shape in one piece."""
    check_sizes(parts=parts)
    if axis not in ("outputs", "inputs", "experts"):
        raise ValueError(f"axis must be one of outputs, inputs, experts, got {axis!r}")
    if axis == "experts" or parts == 1:
        return shape
    i, name = (0, "out_features") if axis == "outputs" else (1, "in_features")
    if shape[i] % (parts * block[i]):
        rule = f"{name} must be a multiple of {parts * block[i]} to be split in {parts}"
        if block[i] == 1:
            raise ValueError(f"{rule}, got {shape[i]}: use another number of ranks")
        raise ValueError(f"{rule} between blocks of {block[i]}, got {shape[i]}: use another number of ranks or format")
    return (shape[0] // parts, shape[1]) if i == 0 else (shape[0], shape[1] // parts)


def taller(format: Any, others: Sequence[Any], step: int, *keys: str) -> tuple[WeightFormat, Sequence[str]] | None:
    """`joined`, for a dataclass whose matrices follow one another if they end on multiples of `step` rows."""
    rows = [each.shape[0] for each in (format, *others)]
    alike = all(type(each) is type(format) and replace(each, out_features=rows[0]) == format for each in others)
    return (replace(format, out_features=sum(rows)), keys) if alike and not any(n % step for n in rows) else None
