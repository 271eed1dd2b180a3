"""Errors that name the argument, its value and the rule."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

FLOATS = (torch.float32, torch.float16, torch.bfloat16)  # in the order of the C++ enum


def check_int(name: str, value: Any, least: int) -> None:
    if type(value) not in (int, torch.SymInt) or value < least:
        raise ValueError(f"{name} must be an integer of at least {least}, got {value!r}")


def check_tensor(
    name: str,
    value: Any,
    dtypes: Collection[torch.dtype],
    device: torch.device | None = None,
    *,
    shape: Sequence[int] | None = None,
    count: int | None = None,
) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if value.layout is not torch.strided:
        raise TypeError(f"{name} must be a dense tensor, got layout {value.layout}")
    if value.dtype not in dtypes:
        raise TypeError(f"{name} must have dtype {' or '.join(map(str, dtypes))}, got {value.dtype}")
    if device is not None and value.device != device:
        raise ValueError(f"{name} must be on {device}, like the other tensors, got {value.device}")
    if shape is not None and tuple(value.shape) != tuple(shape):
        raise ValueError(f"{name} must have shape {list(shape)}, got {list(value.shape)}")
    if count is not None and value.numel() != count:
        raise ValueError(f"{name} must have {count} elements, got {value.numel()}")


def deliver(*results: tuple[str, Tensor | None, Tensor]) -> list[Tensor]:
    """For each (name, out, result), the result: copied into `out` if there is one. A bad `out` leaves all untouched."""
    for name, out, result in results:
        if out is not None:
            check_tensor(name, out, (result.dtype,), result.device, shape=result.shape)
    return [result if out is None else out.copy_(result) for _, out, result in results]
