"""The layouts in which Hopper's matmuls read MXFP4 codes and scales."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, TypeVar

import torch
from torch import Tensor

from ._checks import CODES, SCALES, check_axis, check_shape, check_tensor, check_warps
from ._formats import swizzled_scale_shape, swizzled_value_shape
from ._ops import OPS
from ._runtime.checks import check_choice, check_int

T = TypeVar("T")

_swizzle_values = OPS.define(
    "swizzle_values",
    "(Tensor data, int mma_version) -> Tensor",
    lambda data, mma_version: data.new_empty(data.shape[0], *swizzled_value_shape(*data.shape[1:])),
)
_unswizzle_values = OPS.define(
    "unswizzle_values",
    "(Tensor data, SymInt rows, SymInt columns, int mma_version) -> Tensor",
    lambda data, rows, columns, mma_version: data.new_empty(data.shape[0], rows, columns),
)
_swizzle_scales = OPS.define(
    "swizzle_scales",
    "(Tensor scales, int warps) -> Tensor",
    lambda scales, warps: scales.new_empty(
        scales.shape[0], *swizzled_scale_shape(scales.shape[1], scales.shape[2], warps)
    ),
)
_unswizzle_scales = OPS.define(
    "unswizzle_scales",
    "(Tensor scales, SymInt rows, SymInt blocks, int warps) -> Tensor",
    lambda scales, rows, blocks, warps: scales.new_empty(scales.shape[0], rows, blocks),
)


@dataclass(frozen=True)
class _Layout:
    shape: Sequence[int]
    mx_axis: int

    _DTYPES: ClassVar[tuple[torch.dtype, ...]]

    def __post_init__(self) -> None:
        if isinstance(self.shape, Tensor) or not isinstance(self.shape, Sequence):
            raise TypeError(f"shape must be a sequence of sizes, got {type(self.shape).__name__}")
        shape = tuple(check_int("each size in shape", size, 0) for size in self.shape)
        if len(shape) < 2:
            raise ValueError(f"shape must have at least 2 axes, got {list(shape)}")
        if (axis := check_axis("mx_axis", self.mx_axis, shape)) < len(shape) - 2:
            raise ValueError(f"mx_axis must be one of the last two axes of {list(shape)}, got {self.mx_axis}")
        object.__setattr__(self, "shape", shape)
        object.__setattr__(self, "mx_axis", axis)

    def _mx_last(self, a: int, b: int) -> tuple[int, int]:
        return (a, b) if self.mx_axis == len(self.shape) - 1 else (b, a)

    @property
    def _matrix(self) -> tuple[int, int]:
        return self._mx_last(self.shape[-2], self.shape[-1])

    def _shape_for(self, matrix: tuple[int, int]) -> tuple[int, ...]:
        return *self.shape[:-2], *self._mx_last(*matrix)

    def _apply(self, op: Callable[..., Tensor], data: Tensor, shape: Sequence[int], *arguments: int) -> Tensor:
        """Runs `op` on a batch of matrices whose MX axis is last."""
        check_tensor("data", data, self._DTYPES)
        check_shape("data", data, shape, f"for a layout of {list(self.shape)} with mx_axis={self.mx_axis}")
        last = self.mx_axis == len(shape) - 1
        matrices = (data if last else data.mT).view(torch.uint8)
        out = op(matrices.reshape(math.prod(shape[:-2]), *matrices.shape[-2:]), *arguments)
        out = out.view(*shape[:-2], *out.shape[1:]).view(data.dtype)
        return out if last else out.mT

    def swizzle_block_shape(self, block_shape: T) -> T:
        """Returns it unchanged, as triton_kernels' layouts do on Hopper."""
        return block_shape


@dataclass(frozen=True)
class HopperMXValueLayout(_Layout):
    """Packed MXFP4 codes, in the order in which a warp's lanes need them and with the bits placed for a cheap decode.

    Attributes:
        shape: Of the unswizzled bytes. All but the last two axes are batch axes.
        mx_axis: The packed axis, one of the last two. If it is not the last, results are transposed views.
        mma_version: 3 for wgmma, 2 for mma.sync.
    """

    mma_version: int = 3

    name: ClassVar[str] = "HOPPER_VALUE"
    _DTYPES = CODES

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("mma_version", check_int("mma_version", self.mma_version, 0), (2, 3))

    @property
    def swizzled_shape(self) -> tuple[int, ...]:
        return self._shape_for(swizzled_value_shape(*self._matrix))

    def swizzle_data(self, data: Tensor) -> Tensor:
        return self._apply(_swizzle_values, data, self.shape, self.mma_version)

    def unswizzle_data(self, data: Tensor) -> Tensor:
        return self._apply(_unswizzle_values, data, self.swizzled_shape, *self._matrix, self.mma_version)


@dataclass(frozen=True)
class HopperMXScaleLayout(_Layout):
    """E8M0 scales, ordered so that a lane finds the four for its 64 inputs in one word.

    Attributes:
        shape, mx_axis: As for `HopperMXValueLayout`.
        num_warps: A power of two. triton_kernels' matmul needs its own warp count; ours reads any.
    """

    num_warps: int = 8

    name: ClassVar[str] = "HOPPER_SCALE"
    _DTYPES = SCALES

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "num_warps", check_warps("num_warps", self.num_warps))

    @property
    def swizzled_shape(self) -> tuple[int, ...]:
        return self._shape_for(swizzled_scale_shape(*self._matrix, self.num_warps))

    def swizzle_data(self, data: Tensor) -> Tensor:
        return self._apply(_swizzle_scales, data, self.shape, self.num_warps)

    def unswizzle_data(self, data: Tensor) -> Tensor:
        return self._apply(_unswizzle_scales, data, self.swizzled_shape, *self._matrix, self.num_warps)
