"""A quantized tensor, flattened into what an op can take and a kernel can trust."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._checks import check_choice, check_int, check_tensor

BLOCKSIZES_4BIT = (32, 64, 128, 256, 512, 1024, 2048, 4096)
SCHEMA = (
    "Tensor codes, Tensor table, Tensor absmax, Tensor? nested_absmax, Tensor? nested_table, Tensor? offset, "
    "SymInt[] shape, int blocksize, int nested_blocksize, bool low_first"
)
_FLOAT32 = (torch.float32,)


class Coded(NamedTuple):
    """Codes of 8 bits if `table` has 256 entries, and of 4 bits if it has 16. Scales are nested if there is an offset."""

    codes: Tensor
    table: Tensor
    absmax: Tensor
    nested_absmax: Tensor | None
    nested_table: Tensor | None
    offset: Tensor | None
    shape: Sequence[int]
    blocksize: int
    nested_blocksize: int = 256
    low_first: bool = False

    @property
    def bits(self) -> int:
        return 4 if self.table.numel() == 16 else 8

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def tensors(self) -> tuple[Tensor | None, ...]:
        return self[:6]

    def checked(self, device: torch.device) -> "Coded":
        """The same with contiguous tensors, once it is certain that no kernel can read past one."""
        check_tensor("quant_state.code", self.table, _FLOAT32, device, count=1 << self.bits)
        if self.bits == 4:
            check_choice("quant_state.blocksize", self.blocksize, BLOCKSIZES_4BIT)
        check_int("quant_state.blocksize", self.blocksize, 1)
        check_int("each size in quant_state.shape", min(self.shape, default=0), 0)
        check_tensor("the codes", self.codes, (torch.uint8,), device)
        if self.codes.numel() != (size := -(-self.size * self.bits // 8)):
            raise ValueError(
                f"quant_state.shape {list(self.shape)} needs {size} bytes of codes, got {self.codes.numel()}"
            )
        blocks = -(-self.size // self.blocksize)
        nested = any(tensor is not None for tensor in self.tensors[3:])
        check_tensor("quant_state.absmax", self.absmax, (torch.uint8,) if nested else _FLOAT32, device, count=blocks)
        if nested:
            check_int("quant_state.state2.blocksize", self.nested_blocksize, 1)
            groups = -(-blocks // self.nested_blocksize)
            check_tensor("quant_state.state2.absmax", self.nested_absmax, _FLOAT32, device, count=groups)
            check_tensor("quant_state.state2.code", self.nested_table, _FLOAT32, device, count=256)
            check_tensor("quant_state.offset", self.offset, _FLOAT32, device, count=1)
        fields: list[Any] = [tensor if tensor is None else tensor.contiguous() for tensor in self.tensors]
        return Coded(*fields, *self[6:])
