"""How a block's keys and values lie in `Cache.states`: dense or packed, and for a sliding window in a ring.

The token at position i has place `i % places`. A packed head is the codes of all its places, and then a float32 scale
for each. A code stands for its distance from `MIDDLE`. At 4 bits, byte j has feature j in its low half and feature
j + width / 2 in its high half.

A vector is rotated before it is rounded, which spreads its outliers. Before that, a key loses its usual value and is
divided by its usual spread, which `Attention.balance` holds.
"""

import functools
import math

import torch
from torch import Tensor

from .parts import Attention

# A ring has this many places more than its window needs. So many tokens enter it at once, or can be taken back.
SPARE = 264
MIDDLE, STEP = {8: 128.0, 4: 7.5}, {8: 1 / 127, 4: 0.9 / 8}  # a step is that share of a vector's largest feature
_SCALE_BYTES, _WIDEST_ROTATION = 4, 128


def layout(
    attention: Attention, sequences: int, places: int, dtype: torch.dtype
) -> tuple[tuple[int, ...], torch.dtype]:
    """The shape and dtype for at least that many places. Packed heads start at multiples of 16 bytes."""
    if attention.bits == 16:
        return (2, sequences, attention.kv_heads, places, attention.width), dtype
    size = attention.width * attention.bits // 8 + _SCALE_BYTES
    return (2, sequences, attention.kv_heads, places + -places % 4, size), torch.uint8


def planes(states: Tensor) -> list[Tensor]:
    """Views [2, sequences, kv_heads, places, ...] of all that it holds: the numbers, or the codes and the scales."""
    if states.dtype != torch.uint8:
        return [states]
    places, size = states.shape[3:]
    codes, scales = states.flatten(3).tensor_split([places * (size - _SCALE_BYTES)], 3)
    return [codes.unflatten(3, (places, -1)), scales.view(torch.float32)[..., None]]


def rotated_together(width: int) -> int:
    """How many neighbouring features one Hadamard matrix mixes."""
    return math.gcd(width, _WIDEST_ROTATION)


@functools.cache
def hadamard_signs(size: int, device: torch.device) -> Tensor:
    signs = torch.ones(1, 1, device=device)
    return functools.reduce(torch.kron, [signs.new_tensor([[1, 1], [1, -1]])] * (size.bit_length() - 1), signs)


def _rotated(x: Tensor) -> Tensor:
    """It is its own inverse."""
    size = rotated_together(x.shape[-1])
    return (x.unflatten(-1, (-1, size)) @ hadamard_signs(size, x.device)).flatten(-2) / math.sqrt(size)


def _balance(attention: Attention, positions: Tensor, padding: Tensor) -> tuple[Tensor, Tensor]:
    """The keys' spread and their usual values, to broadcast against [rows, kv_heads, tokens, width]."""
    assert attention.balance is not None
    spread, usual, first = attention.balance[:, :, None]
    return spread, torch.where((positions == padding[:, None])[:, None, :, None], first, usual)


def write(states: Tensor, attention: Attention, start: int, padding: Tensor, keys: Tensor, values: Tensor) -> None:
    """Stores tokens [rows, kv_heads, tokens, width] from position `start` on. `states` has only those rows."""
    positions = torch.arange(start, start + keys.shape[2], device=keys.device)
    places, bits = positions % states.shape[3], attention.bits
    if bits == 16:
        states[0, :, :, places], states[1, :, :, places] = (each.to(states.dtype) for each in (keys, values))
        return
    spread, usual = _balance(attention, positions, padding)
    x = _rotated(torch.stack([(keys.float() - usual) / spread, values.float()]))
    largest = x.abs().amax(-1, keepdim=True)
    x /= largest.clamp(min=1e-30)
    codes = (x / STEP[bits] + MIDDLE[bits] + 0.5).floor().clamp(0, 2**bits - 1)
    levels = codes - MIDDLE[bits]
    own, mixed, theirs = ((a * b).sum(-1, keepdim=True) for a, b in ((x, x), (x, levels), (levels, levels)))
    # A value gets the scale of least error. That would shrink a key, and so flatten the softmax.
    scales = torch.stack([own[0] / mixed[0].clamp(min=1e-30), mixed[1] / theirs[1].clamp(min=1e-30)]) * largest
    codes = codes if bits == 8 else torch.add(*codes.chunk(2, -1), alpha=16)
    for plane, new in zip(planes(states), (codes.byte(), scales), strict=True):
        plane[:, :, :, places] = new


def read(states: Tensor, attention: Attention, first: int, end: int, padding: Tensor) -> Tensor:
    """The keys and values [2, rows, kv_heads, end - first, width] of those positions, in float32 if they are packed."""
    positions = torch.arange(first, end, device=states.device)
    places = slice(first, end) if end <= states.shape[3] else positions % states.shape[3]
    if attention.bits == 16:
        return states[:, :, :, places]
    (codes, scales), (spread, usual) = (
        (p[:, :, :, places] for p in planes(states)),
        _balance(attention, positions, padding),
    )
    codes = codes if attention.bits == 8 else torch.cat([codes & 15, codes >> 4], -1)
    x = _rotated((codes.float() - MIDDLE[attention.bits]) * scales)
    x[0].mul_(spread).add_(usual)
    return x


def move(source: Tensor, rows: Tensor, target: Tensor, to_rows: Tensor, positions: Tensor) -> None:
    """Copies the positions [rows, count] between two rings of any sizes. The host does not wait for the device."""
    for old, new in zip(planes(source), planes(target), strict=True):
        new[:, to_rows[:, None], :, positions % new.shape[3]] = old[:, rows[:, None], :, positions % old.shape[3]]
