"""The steps between a block's products, in plain PyTorch. They define the kernels' results, and serve the CPU."""

import itertools
import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from . import storage
from .parts import Attention, Cache, DeltaRule, Latent

_QUERIES = 128  # that attend at a time, since each has a mask as long as the cache
_CHUNK = 64  # tokens whose corrections are solved for together


def _normed(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    wide = torch.promote_types(x.dtype, torch.float32)
    return F.rms_norm(x.to(wide), weight.shape, weight.to(wide), eps)


def add_norm(x: Tensor, residual: Tensor | None, alpha: float, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """The RMS norm of `residual + alpha * x`, and that sum."""
    total = x if residual is None else residual.add(x, alpha=alpha)
    return _normed(total, weight, eps).to(x.dtype), total


def logits(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """A router's, in its weight's dtype."""
    return F.linear(x.to(weight.dtype), weight, bias)


def turned(x: Tensor, angles: Tensor, paired: bool) -> Tensor:
    """The first features of x, as many as there are cosines and sines, are rotated."""
    (cos, sin), (part, rest) = angles.tensor_split(2, -1), x.tensor_split([angles.shape[-1]], -1)
    low, high = (part[..., ::2], part[..., 1::2]) if paired else part.tensor_split(2, -1)
    halves = [low * cos - high * sin, high * cos + low * sin]
    return torch.cat([torch.stack(halves, -1).flatten(-2), rest] if paired else [*halves, rest], -1)


def _in_step(cache: Cache) -> Iterator[tuple[slice, slice, int]]:
    """Runs of rows that have as many places filled, and neighbouring sequences: the rows, those, and that number."""
    slots, filled = cache.slots.tolist(), cache.filled.tolist()
    for (offset, start), group in itertools.groupby(range(len(slots)), lambda row: (slots[row] - row, filled[row])):
        first, end = (numbers := list(group))[0], numbers[-1] + 1
        yield slice(first, end), slice(first + offset, end + offset), start


def _angles_from(cache: Cache, rows: slice, start: int, tokens: int) -> Tensor:
    """[rows, 1, tokens, ...]."""
    places = torch.arange(start, start + tokens, device=cache.angles.device)
    return cache.angles[(places - cache.padding[rows, None, None]).clamp(min=0)]


def _attend_from(q: Tensor, start: int, past: Tensor, origin: int, attention: Attention, padding: Tensor) -> Tensor:
    """For queries [batch, heads, tokens, width] from position `start` on, and keys and values from `origin` on."""
    (batch, heads, tokens, _), sinks, mask = q.shape, attention.sinks, None
    first, end = max(start - attention.window + 1, 0), start + tokens
    keys, values = past[:, :, :, first - origin : end - origin]
    if tokens > 1 or sinks is not None or padding.any():
        slots, seen = torch.arange(start, end, device=q.device)[:, None], torch.arange(first, end, device=q.device)
        oldest = (slots - attention.window + 1).maximum(padding).minimum(slots)  # padding sees only itself
        mask = ((seen >= oldest) & (seen <= slots))[:, None]
        if sinks is not None:  # a key and a value of zeros, with the sink as its bias
            biases = torch.where(mask, 0, -math.inf).expand(-1, heads, -1, -1)
            mask = torch.cat([biases, sinks.view(-1, 1, 1).expand(batch, -1, tokens, 1)], -1).to(q.dtype)
            keys, values = F.pad(keys, (0, 0, 0, 1)), F.pad(values, (0, 0, 0, 1))
    return F.scaled_dot_product_attention(q, keys, values, mask, scale=attention.scale, enable_gqa=True)


def _attend_all(q: Tensor, start: int, states: Tensor, attention: Attention, padding: Tensor) -> Tensor:
    origin = max(start - attention.window + 1, 0)
    past = storage.read(states, attention, origin, start + q.shape[2], padding).to(q.dtype)
    parts = zip(q.split(_QUERIES, 2), itertools.count(start, _QUERIES), strict=False)
    return _joined([_attend_from(*part, past, origin, attention, padding[:, None, None]) for part in parts], 2)


def _joined(parts: list[Tensor], dim: int = 0) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)


def _heads(qkv: Tensor, attention: Attention) -> Tensor:
    return qkv.unflatten(2, (-1, attention.width)).transpose(1, 2)


def queries(qkv: Tensor, attention: Attention) -> Tensor:
    """[batch, heads, tokens, width], normed but not yet rotated."""
    q = _heads(qkv, attention)[:, : attention.places[0] : 1 + attention.gated]
    return q if attention.q_norm is None else _normed(q, attention.q_norm, attention.eps)


def attend(qkv: Tensor, attention: Attention, states: Tensor, cache: Cache) -> Tensor:
    """For q, k and v side by side [batch, tokens, ...]: stores k and v after each row's filled places, and attends.

    A ring must have room for the tokens beside its window.
    """
    (keys, values), tokens, eps, outs = attention.places, qkv.shape[1], attention.eps, []
    for rows, sequences, start in _in_step(cache):
        heads, own = _heads(qkv[rows], attention), states[:, sequences]
        angles = _angles_from(cache, rows, start, tokens).narrow(-1, attention.table, attention.turning)
        if attention.shares is None:
            k, v = heads[:, keys:][:, : attention.kv_heads], heads[:, values:]
            k = turned(k if attention.k_norm is None else _normed(k, attention.k_norm, eps), angles, attention.paired)
            v = F.rms_norm(v, v.shape[-1:], eps=eps) if attention.norms_values else v
            storage.write(own, attention, start, cache.padding[rows], k, v)
        q = turned(queries(qkv[rows], attention), angles, attention.paired)
        out = _attend_all(q.to(qkv.dtype), start, own, attention, cache.padding[rows])
        outs.append((out * heads[:, 1:keys:2].sigmoid() if attention.gated else out).transpose(1, 2).flatten(2))
    return _joined(outs)


def attend_latent(absorbed: Tensor, q: Tensor, kv: Tensor, latent: Latent, states: Tensor, cache: Cache) -> Tensor:
    """Stores kv [batch, tokens, rank + rotated], and gives each head's weighted mean of the stored vectors.

    Of q [batch, tokens, heads, ...] only the rotated end is read. The rest is `absorbed` [heads, batch, tokens, rank],
    which is also the result's shape.
    """
    (heads, _, tokens, rank), outs = absorbed.shape, []
    for rows, sequences, start in _in_step(cache):
        angles, own = _angles_from(cache, rows, start, tokens)[..., : latent.rotated], states[sequences]
        own[:, start : start + tokens, :rank] = _normed(kv[rows, :, :rank], latent.norm, latent.eps)
        own[:, start : start + tokens, rank:] = turned(kv[rows, :, rank:], angles[:, 0], latent.paired)
        ends = turned(q[rows, :, :, -latent.rotated :].transpose(1, 2), angles, latent.paired).to(q.dtype)
        whole, both = torch.cat([absorbed[:, rows].transpose(0, 1), ends], -1), own[:, None].expand(2, -1, -1, -1, -1)
        out = _attend_all(whole, start, both, Attention(heads, 1, own.shape[-1], latent.scale), cache.padding[rows])
        outs.append(out[..., :rank].transpose(0, 1))
    return _joined(outs, 1)


def _corrected(matrices: Tensor, q: Tensor, k: Tensor, v: Tensor, strength: Tensor, fade: Tensor) -> Tensor:
    """The delta rule for a chunk [batch, heads, tokens, ...]. `fade` is a logarithm, and `matrices` change in place."""
    since = fade.double().cumsum(2)  # its differences must be exact where it is large
    between, left = (since - since.mT).tril().exp().tril().to(q.dtype), since.exp().to(q.dtype)
    wanted = strength * (v - left * (k @ matrices))
    changes = torch.linalg.solve_triangular(strength * (k @ k.mT) * between, wanted, upper=False, unitriangular=True)
    out = left * (q @ matrices) + ((q @ k.mT) * between) @ changes
    matrices.mul_(left[:, :, -1:]).add_((k * between[:, :, -1:].mT).mT @ changes)
    return out


def delta_rule(wide: Tensor, narrow: Tensor, rule: DeltaRule, states: Tensor, cache: Cache) -> Tensor:
    """For inputs [batch, tokens, ...]; each head's result side by side."""
    (features, length), (heads, width, _), tokens, outs = rule.taps.shape, rule.matrices, wide.shape[1], []
    mixed, gates = wide[..., rule.order[: wide.shape[2]]].to(states.dtype).tensor_split([features], -1)
    strength, steps = narrow[..., rule.order[wide.shape[2] :]].to(states.dtype).mT[..., None].chunk(2, 1)
    strength, fade = strength.sigmoid(), -rule.rates[:, None, None] * F.softplus(steps + rule.step_bias[:, None, None])
    for rows, sequences, start in _in_step(cache):
        own = states[sequences] if start else states[sequences].zero_()
        matrices, past = own.tensor_split([math.prod(rule.matrices)], 1)
        is_padding = torch.arange(start, start + tokens, device=wide.device) < cache.padding[rows, None]
        x = torch.cat([past.unflatten(1, (length - 1, features)), mixed[rows].masked_fill(is_padding[..., None], 0)], 1)
        past.copy_(x[:, tokens:].flatten(1))
        x = F.silu(sum((x[:, i : i + tokens] * rule.taps[:, i] for i in range(length)), x.new_zeros(())))
        qk, v = x.tensor_split([2 * rule.key_heads * width], -1)
        qk = F.rms_norm(qk.unflatten(2, (-1, width)), (width,), eps=1e-6 / width).transpose(1, 2) / math.sqrt(width)
        q, k = qk.repeat_interleave(heads // rule.key_heads, 1).chunk(2, 1)
        inputs = q / math.sqrt(width), k, v.unflatten(2, (heads, -1)).transpose(1, 2), strength[rows], fade[rows]
        chunks = zip(*(each.split(_CHUNK, 2) for each in inputs), strict=True)
        outs.append(_joined([_corrected(matrices.unflatten(1, rule.matrices), *chunk) for chunk in chunks], 2))
    return (_normed(_joined(outs), rule.norm, rule.eps).transpose(1, 2).flatten(2) * F.silu(gates)).to(wide.dtype)
