"""Argument checks, shared by every operation."""

import torch
from torch import Tensor

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def check_int(name: str, value: object, low: int, high: int | None = None) -> None:
    if not isinstance(value, int) or isinstance(value, bool):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if value < low or (high is not None and value > high):
        rule = f"at least {low}" if high is None else f"between {low} and {high}"
        raise ValueError(f"{name} must be {rule}, got {value}")


def check_tensor(name: str, value: object) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    return value


def check_float(name: str, value: object, shape: tuple[int, ...] | None = None) -> None:
    tensor = check_tensor(name, value)
    if tensor.dtype not in FLOATS:
        raise TypeError(f"{name} must be float16, bfloat16, float32 or float64, got {tensor.dtype}")
    if shape is not None:
        check_shape(name, tensor, shape)


def check_shape(name: str, tensor: Tensor, shape: tuple[int, ...]) -> None:
    if tensor.shape != shape:
        raise ValueError(f"{name} must have shape {list(shape)}, got {list(tensor.shape)}")


def check_same_device(anchor_name: str, anchor: Tensor, **others: Tensor | None) -> None:
    for name, tensor in others.items():
        if tensor is not None and tensor.device != anchor.device:
            raise ValueError(f"{name} must be on the device of {anchor_name} ({anchor.device}), got {tensor.device}")


def can_read_values(tensor: Tensor) -> bool:
    """False while tracing or capturing a graph, where looking at a value is impossible."""
    if torch.compiler.is_compiling() or tensor.is_meta:
        return False
    return not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())


def check_finite(name: str, tensor: Tensor) -> None:
    if can_read_values(tensor) and not tensor.isfinite().all():
        where = (~tensor.isfinite()).nonzero()[0].tolist()
        raise ValueError(f"{name} must be finite, got {tensor[tuple(where)].item()} at index {where}")


def check_indices(name: str, value: object, bits: int) -> None:
    tensor = check_tensor(name, value)
    if tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool:
        raise TypeError(f"{name} must be an integer tensor, got {tensor.dtype}")
    if can_read_values(tensor) and (outside := tensor.long() >> bits != 0).any():
        raise ValueError(f"{name} must lie in [0, {1 << bits}), got {tensor.long()[outside][0].item()}")
