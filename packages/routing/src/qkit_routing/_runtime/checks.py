"""Checks whose errors name the argument, its value and the rule."""

import operator
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor


def check_int(name: str, value: Any, low: int, high: int | None = None) -> int:
    """`value` as a Python int; numpy's integers are welcome."""
    if not isinstance(value, int | torch.SymInt):
        if isinstance(value, Tensor) or not hasattr(value, "__index__"):
            raise TypeError(f"{name} must be an integer, got {value!r}")
        value = operator.index(value)
    if value < low or (high is not None and value > high):
        rule = f"at least {low}" if high is None else f"between {low} and {high}"
        raise ValueError(f"{name} must be {rule}, got {value}")
    return value


def check_choice(name: str, value: Any, choices: Collection[Any]) -> None:
    if value not in tuple(choices):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")
