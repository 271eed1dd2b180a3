"""A weight in the form that the matmuls read."""

import dataclasses
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from ._checks import CODES, SCALES, check_shape, check_tensor, check_warps
from ._formats import BLOCK, ceil_div, swizzled_scale_shape, swizzled_value_shape
from ._runtime.checks import check_int
from .hopper import HopperMXScaleLayout, HopperMXValueLayout
from .quantize import dequantize_mx

MOST_ROWS = 2**31 - 2**16  # and features: kernels count them in 32 bits, and a little past the last


def _check_rank(data: Tensor) -> None:
    if data.dim() not in (2, 3):
        raise ValueError(f"data must be a matrix or a stack of them, got shape {list(data.shape)}")


def _scale_shape(shape: tuple[int, ...], axis: int) -> list[int]:
    return [ceil_div(size, BLOCK // 2) if i == axis else size for i, size in enumerate(shape)]


@dataclass(frozen=True, eq=False)
class MXFP4Weight:
    """A swizzled matrix [N, K], or a stack [experts, N, K]. Make one with `pack` or `from_swizzled`.

    It is a run-time form: checkpoints should hold what `unpack` returns.

    Attributes:
        data: uint8, in `HopperMXValueLayout` with the MX axis last and mma version 3.
        scales: uint8, in `HopperMXScaleLayout` with the MX axis last and `scale_warps`.
        out_features: N.
        in_features: K.
    """

    data: Tensor
    scales: Tensor
    out_features: int
    in_features: int
    scale_warps: int = 1

    def __post_init__(self) -> None:
        check_tensor("data", self.data, (torch.uint8,))
        check_tensor("scales", self.scales, (torch.uint8,), self.data)
        _check_rank(self.data)
        n = check_int("out_features", self.out_features, 0, MOST_ROWS)
        k = check_int("in_features", self.in_features, 0, MOST_ROWS)
        if k % 2:
            raise ValueError(f"in_features must be even, as a byte holds two codes, got {k}")
        experts, warps = self.data.shape[:-2], check_warps("scale_warps", self.scale_warps)
        reason = "swizzled from out_features by in_features"
        check_shape("data", self.data, (*experts, *swizzled_value_shape(n, k // 2)), reason)
        check_shape("scales", self.scales, (*experts, *swizzled_scale_shape(n, ceil_div(k, BLOCK), warps)), reason)

    @classmethod
    def pack(cls, data: Tensor, scales: Tensor) -> Self:
        """From the results of `quantize_mx` along the last axis, or from gpt-oss's blocks [..., N, K / 32, 16]."""
        check_tensor("data", data, CODES)
        check_tensor("scales", scales, SCALES, data)
        if data.dim() > 2 and data.shape == (*scales.shape, BLOCK // 2):
            data = data.flatten(-2)
        _check_rank(data)
        layout = HopperMXValueLayout(data.shape, -1)
        return cls.from_swizzled(layout.swizzle_data(data), scales, layout)

    @classmethod
    def from_swizzled(
        cls,
        data: Tensor,
        scales: Tensor,
        value_layout: HopperMXValueLayout,
        scale_layout: HopperMXScaleLayout | None = None,
    ) -> Self:
        """From tensors in these layouts, such as triton_kernels' matmul takes; without `scale_layout`, plain scales.

        Data of mma version 3 and swizzled scales are shared, not copied.
        """
        check_tensor("data", data, CODES)
        check_tensor("scales", scales, SCALES, data)
        if not isinstance(value_layout, HopperMXValueLayout):
            raise TypeError(f"value_layout must be qkit_layouts' HopperMXValueLayout, got {type(value_layout)}")
        if not isinstance(scale_layout, HopperMXScaleLayout | None):
            raise TypeError(f"scale_layout must be qkit_layouts' HopperMXScaleLayout, got {type(scale_layout)}")
        check_shape("data", data, value_layout.swizzled_shape, "that of value_layout, swizzled")
        shape, axis = tuple(value_layout.shape), value_layout.mx_axis
        plain = _scale_shape(shape, axis)
        if scale_layout is None:
            check_shape("scales", scales, plain, f"one for every {BLOCK} elements of data {list(shape)}")
            scale_layout = HopperMXScaleLayout(plain, axis, 1)
            scales = scale_layout.swizzle_data(scales)
        elif (list(scale_layout.shape), scale_layout.mx_axis) != (plain, axis):
            raise ValueError(f"scale_layout must have shape {plain} and mx_axis={axis}, got {scale_layout}")
        check_shape("scales", scales, scale_layout.swizzled_shape, "that of scale_layout, swizzled")
        if value_layout.mma_version != 3:
            data = HopperMXValueLayout(shape, axis).swizzle_data(value_layout.unswizzle_data(data))
        last = axis == len(shape) - 1
        data, scales = ((t if last else t.mT).view(torch.uint8).contiguous() for t in (data, scales))
        return cls(data, scales, shape[-2 if last else -1], 2 * shape[axis], scale_layout.num_warps)

    @property
    def shape(self) -> torch.Size:
        """Of the dense weight."""
        return torch.Size((*self.data.shape[:-2], self.out_features, self.in_features))

    def unpack(self) -> tuple[Tensor, Tensor]:
        """Plain data [..., N, K / 2] and scales."""
        shape = *self.shape[:-1], self.in_features // 2
        scale_layout = HopperMXScaleLayout(_scale_shape(shape, len(shape) - 1), -1, self.scale_warps)
        return HopperMXValueLayout(shape, -1).unswizzle_data(self.data), scale_layout.unswizzle_data(self.scales)

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        return dequantize_mx(*self.unpack(), dtype=dtype)

    def to(self, device: torch.device | str | int) -> Self:
        if isinstance(device, torch.dtype):
            raise TypeError(f"device must be a device, got {device}: the weight serves activations of any dtype")
        return dataclasses.replace(self, data=self.data.to(device), scales=self.scales.to(device))
