"""A quantized tensor, flattened into what an op can take and a kernel can trust."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ._checks import check_int, check_tensor
from ._runtime.checks import check_choice

BLOCKSIZES_4BIT = (32, 64, 128, 256, 512, 1024, 2048, 4096)
SCHEMA = (
    "Tensor codes, Tensor table, Tensor absmax, Tensor? nested_absmax, Tensor? nested_table, Tensor? offset, "
    "SymInt[] shape, int blocksize, int nested_blocksize, bool low_first"
)
_FLOAT32, _UINT8 = (torch.float32,), (torch.uint8,)


class Coded(NamedTuple):
    """8-bit codes if `table` has 256 entries, and 4-bit ones if it has 16. Scales are nested if there is an offset."""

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
        codes, table, absmax, nested_absmax, nested_table, offset, shape, blocksize, nested_blocksize, _ = self
        bits, size = self.bits, self.size
        check_tensor("quant_state.code", table, _FLOAT32, device, count=1 << bits)
        if bits == 4:
            check_choice("quant_state.blocksize", blocksize, BLOCKSIZES_4BIT)
        check_int("quant_state.blocksize", blocksize, 1)
        check_int("each size in quant_state.shape", min(shape) if shape else 0, 0)
        check_tensor("the codes", codes, _UINT8, device)
        if codes.numel() != (needed := -(-size * bits // 8)):
            raise ValueError(f"quant_state.shape {list(shape)} needs {needed} bytes of codes, got {codes.numel()}")
        blocks, nested = -(-size // blocksize), not (nested_absmax is nested_table is offset is None)
        check_tensor("quant_state.absmax", absmax, _UINT8 if nested else _FLOAT32, device, count=blocks)
        if nested:
            check_int("quant_state.state2.blocksize", nested_blocksize, 1)
            groups = -(-blocks // nested_blocksize)
            check_tensor("quant_state.state2.absmax", nested_absmax, _FLOAT32, device, count=groups)
            check_tensor("quant_state.state2.code", nested_table, _FLOAT32, device, count=256)
            check_tensor("quant_state.offset", offset, _FLOAT32, device, count=1)
        return Coded._make([tensor if tensor is None else tensor.contiguous() for tensor in self[:6]] + [*self[6:]])
