"""The steps between a block's products, in plain PyTorch. They define the kernels' results, and serve the CPU."""

import itertools
import math

import torch
import torch.nn.functional as F
from torch import Tensor

from .parts import Attention, Cache

_QUERIES = 128  # that attend at a time, since each has a mask as long as the cache


def _normed(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    wide = torch.promote_types(x.dtype, torch.float32)
    return F.rms_norm(x.to(wide), weight.shape, weight.to(wide), eps)


def add_norm(x: Tensor, residual: Tensor | None, alpha: float, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """The RMS norm of `residual + alpha * x`, and that sum."""
    total = x if residual is None else residual.add(x, alpha=alpha)
    return _normed(total, weight, eps).to(x.dtype), total


def gate(x: Tensor) -> Tensor:
    gates, ups = x.chunk(2, -1)
    return F.silu(gates).mul_(ups)


def _attend_from(q: Tensor, start: int, states: Tensor, attention: Attention, padding: Tensor) -> Tensor:
    """For queries [batch, heads, tokens, width] in the slots from `start` on."""
    (batch, heads, tokens, _), sinks, mask = q.shape, attention.sinks, None
    first, end = max(start - attention.window + 1, 0), start + tokens
    keys, values = states[:, :, :, first:end]
    if tokens > 1 or sinks is not None or padding.any():
        slots, seen = torch.arange(start, end, device=q.device)[:, None], torch.arange(first, end, device=q.device)
        oldest = (slots - attention.window + 1).maximum(padding).minimum(slots)  # padding sees only itself
        mask = ((seen >= oldest) & (seen <= slots))[:, None]
        if sinks is not None:  # a key and a value of zeros, with the sink as its bias
            biases = torch.where(mask, 0, -math.inf).expand(-1, heads, -1, -1)
            mask = torch.cat([biases, sinks.view(-1, 1, 1).expand(batch, -1, tokens, 1)], -1).to(q.dtype)
            keys, values = F.pad(keys, (0, 0, 0, 1)), F.pad(values, (0, 0, 0, 1))
    return F.scaled_dot_product_attention(q, keys, values, mask, scale=attention.scale, enable_gqa=True)


def attend(qkv: Tensor, attention: Attention, states: Tensor, cache: Cache) -> Tensor:
    """For q, k and v side by side [batch, tokens, ...]: stores k and v after each row's filled places, and attends."""
    slots, filled, outs = cache.slots.tolist(), cache.filled.tolist(), []
    for (offset, start), group in itertools.groupby(range(len(qkv)), lambda row: (slots[row] - row, filled[row])):
        rows = slice((numbers := list(group))[0], numbers[-1] + 1)
        own = states[:, rows.start + offset : rows.stop + offset]
        outs.append(_attend_in_step(qkv[rows], attention, own, cache.angles, start, cache.padding[rows, None, None]))
    return outs[0] if len(outs) == 1 else torch.cat(outs)


def _attend_in_step(
    qkv: Tensor, attention: Attention, states: Tensor, angles: Tensor, filled: int, padding: Tensor
) -> Tensor:
    """For rows that have the same number of places filled."""
    heads, kv_heads, width, *_, q_norm, k_norm, eps = attention
    batch, tokens, _ = qkv.shape
    end = filled + tokens
    qk, v = qkv.view(batch, tokens, -1, width).transpose(1, 2).tensor_split([heads + kv_heads], 1)
    if q_norm is not None and k_norm is not None:
        qk = torch.cat([_normed(qk[:, :heads], q_norm, eps), _normed(qk[:, heads:], k_norm, eps)], 1)
    slots = torch.arange(end - tokens, end, device=qkv.device)
    (cos, sin), (low, high) = angles[(slots - padding).clamp(min=0)].chunk(2, -1), qk.chunk(2, -1)
    qk = torch.cat([low * cos - high * sin, high * cos + low * sin], -1).to(qkv.dtype)
    states[0, :, :, end - tokens : end], states[1, :, :, end - tokens : end] = qk[:, heads:], v

    parts = zip(qk[:, :heads].split(_QUERIES, 2), range(end - tokens, end, _QUERIES), strict=True)
    outs = [_attend_from(q, start, states, attention, padding) for q, start in parts]
    return (outs[0] if len(outs) == 1 else torch.cat(outs, 2)).transpose(1, 2).reshape(batch, tokens, heads * width)
