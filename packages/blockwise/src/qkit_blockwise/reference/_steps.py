"""Optimizer steps."""

import torch
from torch import Tensor

from .._coded import Coded
from .._rules import ADEMAMIX, BLOCK, LION, MOMENTUM, RMS, Batch
from .._runtime.cards import widest_float
from .._tables import builtin
from ._codes import decode, encode


def _stored(batch: Batch, i: int) -> list[tuple[Tensor, Tensor | None, str]]:
    """Flat views of a slot's m, v and slow, as far as the rule has them, each with its scales and its kind of table."""
    halves, slots = 1 + (batch.rule == ADEMAMIX), batch.slots
    scales = [None] * halves if slots.absmax1 is None else slots.absmax1[i].view(halves, -1)
    states: list[tuple[Tensor, Tensor | None, str]] = [
        (half, scales[j], "signed") for j, half in enumerate(slots.state1[i].view(halves, -1))
    ]
    if slots.state2 is not None:
        states.insert(
            1, (slots.state2[i].view(-1), None if slots.absmax2 is None else slots.absmax2[i].view(-1), "unsigned")
        )
    return states


def _advance(batch: Batch, i: int) -> tuple[Tensor, Tensor, list[Tensor]]:
    """Which elements are skipped, the direction w, and the next states."""
    c, grad = batch.coefficients, batch.slots.g[i].flatten().float()
    old = [
        state
        if scales is None
        else decode(Coded(state, builtin(kind, state.device), scales, None, None, None, state.shape, BLOCK))
        for state, scales, kind in _stored(batch, i)
    ]
    g = c.grad_scale * grad + c.coupled * batch.slots.p[i].flatten().float()
    first = c.keep1 * old[0] + c.take1 * (g * g if batch.rule == RMS else g)
    if batch.rule == MOMENTUM:
        w, new = c.keep2 * first + c.take2 * g, [first]
    elif batch.rule == LION:
        w, new = torch.where(first.isfinite(), first.sign(), torch.nan), [c.keep2 * old[0] + c.take2 * g]
    elif batch.rule == RMS:
        w, new = g / (first.sqrt() + c.eps), [first]
    else:
        new = [first, c.keep2 * old[1] + c.take2 * (g * g), *(c.keep3 * slow + c.take3 * g for slow in old[2:])]
        w = (first + c.mix * new[2] if batch.rule == ADEMAMIX else first) / (new[1].sqrt() + c.eps)
    if batch.slots.absmax1 is not None:  # one state that is not finite would ruin its block's scale
        finite = torch.stack(new).isfinite().all(0)
        new = [torch.where(finite, state, 0) for state in new]
    skip = (grad == 0) & batch.skip_zeros
    return skip, w.masked_fill(skip, 0), [torch.where(skip, *pair) for pair in zip(old, new, strict=True)]


def _round_stochastically(p: Tensor, seed: int) -> Tensor:
    """Adds 16 bits of a hash of each index to what bfloat16 drops, and truncates."""
    h = (torch.arange(len(p), device=p.device) * 0x9E3779B1 + seed) & 0xFFFFFFFF
    h = (h ^ h >> 16) * 0x85EBCA6B & 0xFFFFFFFF
    h = (h ^ h >> 13) * 0xC2B2AE35 & 0xFFFFFFFF
    return torch.where(p.isnan(), p, ((p.view(torch.int32) + (h >> 16).int()) & -0x10000).view(torch.float32))


def step_squares(batch: Batch) -> Tensor:
    """Σp² and Σw² of each slot, in float64. Changes nothing."""
    pairs = [torch.stack([p.flatten().float(), _advance(batch, i)[1]]) for i, p in enumerate(batch.slots.p)]
    return torch.stack([pair.to(widest_float(pair.device)).square().sum(1) for pair in pairs])


def step(batch: Batch, clips: Tensor | None = None) -> None:
    """Steps each slot in place, as `Coefficients` describes, with its factor in `clips` if there are any."""
    c, lr = batch.coefficients, torch.as_tensor(batch.lr, dtype=torch.float32).reshape(())
    for i, parameter in enumerate(batch.slots.p):
        skip, w, states = _advance(batch, i)
        p = parameter.flatten().float()
        p = torch.where(skip, p, p * (1 - lr * c.decoupled) - lr * c.rate * (1 if clips is None else clips[i]) * w)
        parameter.view(-1).copy_(p if batch.slots.seeds is None else _round_stochastically(p, batch.slots.seeds[i]))
        for state, (stored, scales, kind) in zip(states, _stored(batch, i), strict=True):
            if scales is None:
                stored.copy_(state)
                continue
            codes, largest = encode(state, builtin(kind, state.device), BLOCK)
            if kind == "unsigned":  # a positive v never becomes 0, or m would be divided by eps alone
                codes = codes.maximum((state > 0).to(torch.uint8))
            stored.copy_(codes)
            scales.copy_(largest)
