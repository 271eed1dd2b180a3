"""Paths as rings of bits, and the three matrix layouts.

These are a few whole-tensor operations each, so they serve as the implementation on every device.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..code import Code
from ..spec import MatrixSpec


def _join(bits: Tensor) -> Tensor:
    """The integers whose bits, most significant first, lie along the last axis."""
    shifts = torch.arange(bits.shape[-1] - 1, -1, -1, dtype=torch.int32, device=bits.device)
    return (bits << shifts).sum(dim=-1, dtype=torch.int32)


def _split(numbers: Tensor, width: int) -> Tensor:
    shifts = torch.arange(width - 1, -1, -1, dtype=torch.int32, device=numbers.device)
    return ((numbers.int()[..., None] >> shifts) & 1).flatten(-2)


def pack(states: Tensor, code: Code) -> Tensor:
    """Tail-biting paths [..., N] as int16 words: the top K * V bits of each state, in order."""
    ring = _split(states.int() >> (code.L - code.step_bits), code.step_bits)
    return _join(F.pad(ring, (0, -ring.shape[-1] % 16)).unflatten(-1, (-1, 16))).to(torch.int16)


def unpack(packed: Tensor, code: Code, T: int) -> Tensor:
    """The int32 paths [..., T / V] of packed sequences of T weights."""
    start = torch.arange(1, T // code.V + 1, device=packed.device) * int(2 * code.K * code.V) // 2 - code.step_bits
    words = F.pad(packed.long() & 0xFFFF, (0, 2))

    def window(at: Tensor) -> Tensor:
        three = words[..., at // 16] << 32 | words[..., at // 16 + 1] << 16 | words[..., at // 16 + 2]
        return three >> (48 - code.L - at % 16) & ((1 << code.L) - 1)

    # A window that passes the end of the ring takes its last bits from the start.
    wrapped = (start + code.L - int(T * code.K)).clamp(min=0)
    return (window(start) >> wrapped << wrapped | window(start[:1] * 0) >> (code.L - wrapped)).int()


def to_tiles(matrix: Tensor, spec: MatrixSpec) -> Tensor:
    """A matrix of whole tiles as sequences [tile rows, tile columns, T], in the order of the search."""
    tiles = matrix.unflatten(1, (-1, spec.td_y)).unflatten(0, (-1, spec.td_x)).transpose(1, 2)
    if spec.layout == "kernel":  # row bits p1 | p7 p6 p5, column bits p2 | p4 p3 | p0
        tiles = tiles.reshape(*tiles.shape[:2], 2, 8, 2, 4, 2).permute(0, 1, 3, 5, 4, 2, 6)
    elif spec.layout == "blocks":  # row bits p2 | p7 p6 p5, column bits p1 | p4 p3 | p0
        tiles = tiles.reshape(*tiles.shape[:2], 2, 8, 2, 4, 2).permute(0, 1, 3, 5, 2, 4, 6)
    return tiles.flatten(2)


def from_tiles(tiles: Tensor, spec: MatrixSpec) -> Tensor:
    """The inverse of `to_tiles`."""
    down, across = tiles.shape[:2]
    if spec.layout == "kernel":
        tiles = tiles.reshape(down, across, 8, 4, 2, 2, 2).permute(0, 1, 5, 2, 4, 3, 6)
    elif spec.layout == "blocks":
        tiles = tiles.reshape(down, across, 8, 4, 2, 2, 2).permute(0, 1, 4, 2, 5, 3, 6)
    return tiles.reshape(down, across, spec.td_x, spec.td_y).transpose(1, 2).reshape(down * spec.td_x, -1)


def _swap_bytes(data: Tensor) -> Tensor:
    return data.reshape(-1, 2).flip(1)


def _turned(words: Tensor, bits: int) -> Tensor:
    """Rings [..., words] that start `bits` later, or earlier if that is negative."""
    whole, part = divmod(bits, 16)
    wide = words.roll(-whole, -1).int() & 0xFFFF
    return (wide << part | wide.roll(-1, -1) >> (16 - part)).to(torch.int16)


def _in_pairs(words: Tensor, spec: MatrixSpec) -> Tensor:
    """As words of 32 bits have them. At half a width those would straddle the eighths of a ring, so there are none."""
    return words if spec.code.has_half else words.reshape(-1, 2).flip(1)


def store_rings(rings: Tensor, spec: MatrixSpec) -> Tensor:
    """For the layout of blocks: each tile's words, in order, as the `trellis` tensor."""
    eighths = rings.reshape(-1, 4, 8, spec.trellis_shape[1] // 8).transpose(1, 2)
    return _in_pairs(eighths, spec).reshape(spec.trellis_shape).contiguous()


def load_rings(trellis: Tensor, spec: MatrixSpec) -> Tensor:
    """The inverse of `store_rings`."""
    eighths = _in_pairs(trellis, spec).reshape(-1, 8, 4, spec.trellis_shape[1] // 8)
    return eighths.transpose(1, 2).reshape(spec.trellis_shape)


def store_tiles(words: Tensor, spec: MatrixSpec) -> Tensor:
    """Packed tiles [tile rows, tile columns, words] as the `trellis` tensor."""
    if spec.layout == "kernel":
        down, across = words.shape[0] // 2, words.shape[1] // 2
        ring = _swap_bytes(words.contiguous().view(torch.uint8)).view(down, 2, across, 2, 32, spec.code.K)
        words = ring.permute(0, 2, 4, 3, 1, 5).flip(5).contiguous().view(-1).view(torch.int16)
    elif spec.layout == "blocks":  # a state ends with its step's bits, as in EXL3
        return store_rings(_turned(words, spec.code.L - spec.code.step_bits), spec)
    return words.reshape(spec.trellis_shape).contiguous()


def load_tiles(trellis: Tensor, spec: MatrixSpec) -> Tensor:
    """The inverse of `store_tiles`."""
    down, across = spec.padded_shape[0] // spec.td_x, spec.padded_shape[1] // spec.td_y
    if spec.layout == "kernel":
        groups = trellis.contiguous().view(torch.uint8).view(down // 2, across // 2, 32, 2, 2, spec.code.K)
        trellis = _swap_bytes(groups.flip(5).permute(0, 4, 1, 3, 2, 5)).view(torch.int16)
    elif spec.layout == "blocks":
        trellis = _turned(load_rings(trellis, spec), spec.code.step_bits - spec.code.L)
    return trellis.reshape(down, across, -1)


def pack_matrix(states: Tensor, spec: MatrixSpec) -> Tensor:
    """The `trellis` tensor of paths [tile rows, tile columns, T / V]."""
    return store_tiles(pack(states, spec.code), spec)


def unpack_matrix(trellis: Tensor, spec: MatrixSpec) -> Tensor:
    """The inverse of `pack_matrix`."""
    return unpack(load_tiles(trellis, spec), spec.code, spec.tile_size)
