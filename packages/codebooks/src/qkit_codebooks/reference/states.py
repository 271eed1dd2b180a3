"""From a state to its V values."""

import torch
from torch import Tensor

from .. import bytesum
from ..code import Code

_WORD = 0xFFFFFFFF


def _byte_sum(z: Tensor) -> Tensor:
    total = (z & 255) + (z >> 8 & 255) + (z >> 16 & 255) + (z >> 24 & 255) - 510
    # By a tensor, since a GPU turns division by a Python number into an inexact multiplication.
    return total.float() / torch.full((), 147.800537109375, dtype=torch.float32, device=z.device)


def _as_half(bits: Tensor) -> Tensor:
    return bits.to(torch.int16).view(torch.float16).float()


def _computed(s: Tensor, mode: str) -> Tensor:
    if mode == "1mad":
        return _byte_sum((34038481 * s + 76625530) & _WORD)
    if mode == "2mad":
        z = (264435761 * s + 1013904223) & _WORD
        return _byte_sum((z + (1664525 * z >> 32)) & _WORD)
    multiplier, increment = bytesum.EXL3_HASHES[mode]
    z = multiplier * s + increment
    if mode == "mul1":  # exact in float32, and so rounded once
        total = (z & 255) + (z >> 8 & 255) + (z >> 16 & 255) + (z >> 24 & 255)
        return ((1024 + total).float() * (1774 / 2**18) - 1329 / 128).half().float()
    z = (z & 0x8FFF8FFF) ^ 0x3B603B60
    return (_as_half(z & 0xFFFF) + _as_half(z >> 16)).half().float()


def _framed_bytes(s: Tensor, code: Code) -> Tensor:
    z = s * code.multipliers[0]
    centred = [(z >> shift & 255).float() - 127.5 for shift in (0, 8, 16, 24)]
    values = [sum(map(torch.mul, centred, row), centred[0].new_zeros(())) for row in code.frame]
    return torch.stack(values, -1) * bytesum.unit(code.V)


def table_entries(states: Tensor, code: Code) -> tuple[Tensor, Tensor]:
    """For a table mode: each state's row of the table, and which of its V components are negated."""
    s, Q = states.long(), code.tlut_bits
    negated = torch.zeros((*s.shape, code.V), dtype=torch.bool, device=s.device)
    if code.decode_mode == "lut":
        return s, negated
    if code.decode_mode == "lattice":
        for v in range(code.V):
            negated[..., v] = (s * code.multipliers[1] >> (15 + 16 * v)) & 1 == 1
        return (s * code.multipliers[0] & 0xFFFF) >> (16 - Q), negated
    h = s * (s + 1)
    if code.decode_mode == "quantlut":
        return (h & 0xFFFF) >> (16 - Q), negated
    negated[..., 0] = (h >> 15) & 1 == 1
    return (h & 0x7FFF) >> (15 - Q), negated


def decode(states: Tensor, tlut: Tensor | None, code: Code) -> Tensor:
    """The values [..., V] of integer states: float32, or float64 from a float64 table."""
    if code.decode_mode == "bytesum":
        return _framed_bytes(states.long(), code)
    if tlut is None:
        return _computed(states.long(), code.decode_mode)[..., None]
    rows, negated = table_entries(states, code)
    values = tlut.to(torch.promote_types(tlut.dtype, torch.float32))[rows]
    return torch.where(negated, -values, values)
