"""The built-in tables, as tensors that a caller may keep."""

import torch
from torch import Tensor

from ._ops import OPS
from ._runtime.checks import check_choice
from ._tables import SIZES, builtin


def _run_table(_: object, like: Tensor, kind: str) -> Tensor:
    """A new copy of a table on the device of `like`. As an op it can stand in compiled and captured graphs."""
    check_choice("kind", kind, SIZES)
    return builtin(kind, like.device).clone()


table_beside = OPS.define(
    "table",
    "(Tensor like, str kind) -> Tensor",
    lambda like, kind: like.new_empty(SIZES[kind], dtype=torch.float32),
    run=_run_table,
)


def create_dynamic_map(signed: bool = True, max_exponent_bits: int = 7, total_bits: int = 8) -> Tensor:
    """The dynamic 8-bit table: 256 ascending float32 values in [-1, 1], or in [0, 1] if not `signed`."""
    check_choice("max_exponent_bits", max_exponent_bits, (7, 8) if signed else (7,))  # a sign leaves room for seven
    check_choice("total_bits", total_bits, (8,))
    return table_beside(torch.empty(0), "signed" if signed else "unsigned")


def get_4bit_type(typename: str, device: torch.device | str | None = None, blocksize: int = 64) -> Tensor:
    """The 16 float32 values of "nf4" or "fp4", by code. They are the same for every `blocksize`."""
    check_choice("typename", typename, ("nf4", "fp4"))
    return table_beside(torch.empty(0, device=device), typename)
