"""Plans and launches `step.cu`."""

import functools
import math
import struct
from typing import Any

import torch
from torch import Tensor

from ...._runtime import cards, nvrtc
from ... import storage
from ...parts import Attention, Cache

_ARGUMENTS = struct.Struct("13Q2f3i4x")
_MOST_SPLITS = 32
_SHORT = 2048  # places, up to which smaller blocks are faster
# With more key heads in a batch, or with no more places, Triton reads a dense cache as fast or faster.
_DENSE_HEADS, _DENSE_PLACES = 64, 256


def takes(qkv: Tensor, attention: Attention, states: Tensor) -> bool:
    """A warp's registers must hold 16 tokens, and the tensor cores' narrow side a key head's queries."""
    return (
        not qkv.is_cpu
        and qkv.shape[1] == 1
        and qkv.itemsize == 2
        and attention.width in (64, 128, 256)
        and attention.width * attention.bits <= 2048
        and attention.heads <= 8 * attention.kv_heads
        and (
            attention.bits < 16
            or (qkv.shape[0] * attention.kv_heads <= _DENSE_HEADS and states.shape[3] > _DENSE_PLACES)
        )
        and nvrtc.usable(qkv.device)
    )


@functools.cache
def _kernel(a: Attention, row: int, turns: int, warps: int, card: cards.Card, *dtypes: torch.dtype) -> nvrtc.Kernel:
    """`a` has no tensors."""
    number, weight, sink = (nvrtc.C_TYPES[dtype] for dtype in dtypes)
    shared = 16 * a.width + 4 * (9 + warps * (16 + a.heads // a.kv_heads * (a.width + 4)))
    sizes = {"HEADS": a.heads, "KV_HEADS": a.kv_heads, "D": a.width, "ROW": row, "R": a.turning, "TURNS": turns}
    sizes |= {"K_AT": a.places[0], "V_AT": a.places[1], "BITS": a.bits, "SHARED_BYTES": shared}
    sizes |= {"WARPS": warps, "RESIDENT": (16 if a.width <= 128 else 8) // warps}
    flags = {"PAIRED": a.paired, "GATED": a.gated, "NORMS": a.norms_values, "WRAPS": a.slides}
    defines: dict[str, Any] = sizes | {name: int(flag) for name, flag in flags.items()}
    defines |= {"STORES": int(a.shares is None), "MIDDLE": storage.MIDDLE.get(a.bits), "STEP": storage.STEP.get(a.bits)}
    # A share times a packed value's scale could fall below float16's range.
    defines |= {"NUMBER": number, "OPERAND": number if a.bits == 16 else "bf16", "WEIGHT": weight, "SINK": sink}
    defines = {name: value or 0 for name, value in defines.items()}
    return nvrtc.Kernel(("heads", "step"), defines, 32 * warps, shared, card.pdl, folder="decoding/_gpu/cuda")


def attend(qkv: Tensor, attention: Attention, states: Tensor, cache: Cache) -> Tensor:
    heads, kv_heads, width, scale, window, sinks, q_norm, k_norm, eps = attention[:9]
    qkv, batch, card = qkv.contiguous(), len(qkv), cards.card_of(qkv.device)
    weight = next((norm.dtype for norm in (q_norm, k_norm) if norm is not None), qkv.dtype)
    dtypes = qkv.dtype, weight, qkv.dtype if sinks is None else sinks.dtype
    bare = attention._replace(sinks=None, q_norm=None, k_norm=None, balance=None)
    warps = 4 if heads <= 4 * kv_heads and (states.shape[3] <= _SHORT or batch * kv_heads > card.processors) else 8
    kernel = _kernel(bare, qkv.shape[2] // width, cache.angles.shape[1], warps, card, *dtypes)
    splits = max(min(kernel.defines["RESIDENT"] * card.processors // max(batch * kv_heads, 1), _MOST_SPLITS), 1)
    out = qkv.new_empty(batch, 1, heads * width)
    partial = qkv.new_empty(batch * heads * (splits > 1), splits, width + 4, dtype=torch.float32)
    tensors = qkv, out, states, cache.angles[:, attention.table :], attention.balance, *cache[2:5]
    weights = q_norm, None if k_norm is None else k_norm.to(weight), sinks
    pointers = [0 if t is None else t.data_ptr() for t in (*tensors, *weights, partial, cache.arrivals)]
    numbers = eps, scale * math.log2(math.e), states.shape[1] * kv_heads, states.shape[3], window
    if batch:
        nvrtc.launch(kernel, qkv.device, (batch * kv_heads, splits), _ARGUMENTS.pack(*pointers, *numbers))
    return out
