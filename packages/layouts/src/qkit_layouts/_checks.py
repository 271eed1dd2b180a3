"""Argument checks. None reads a value from a GPU."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ._runtime.checks import check_int

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
INTEGERS = (torch.int8, torch.int16, torch.int32, torch.int64, torch.uint8)
CODES = (torch.uint8, torch.float4_e2m1fn_x2)
SCALES = (torch.uint8, torch.float8_e8m0fnu)


def check_warps(name: str, value: Any) -> int:
    value = check_int(name, value, 1, 1024)
    if value & (value - 1):
        raise ValueError(f"{name} must be a power of two, got {value}")
    return value


def check_tensor(name: str, value: Any, dtypes: tuple[torch.dtype, ...], beside: Tensor | None = None) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if value.dtype not in dtypes:
        raise TypeError(f"{name} must have one of the dtypes {', '.join(map(str, dtypes))}, got {value.dtype}")
    if beside is not None and value.device != beside.device:
        raise ValueError(f"{name} must be on the device of the other tensors ({beside.device}), got {value.device}")


def check_shape(name: str, value: Tensor, shape: Sequence[int], reason: str) -> None:
    if tuple(value.shape) != tuple(shape):
        raise ValueError(f"{name} must have shape {list(shape)} ({reason}), got {list(value.shape)}")


def check_axis(name: str, axis: Any, shape: Sequence[int]) -> int:
    """Returns the axis counted from the front."""
    if len(shape) == 0:
        raise ValueError(f"{name}={axis} must name an axis, but the tensor has none")
    return check_int(name, axis, -len(shape), len(shape) - 1) % len(shape)
