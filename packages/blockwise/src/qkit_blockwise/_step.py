"""Checks the tensors of an optimizer step and runs it. The classes and the functions both come through here."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from ._checks import FLOATS, check_tensor
from ._ops import OPS
from ._rules import ADEMAMIX, BLOCK, Batch, Slots
from ._runtime.cards import widest_float
from ._tables import builtin

_CHECKED_TABLES = WeakTensorKeyDictionary()


def check_lr(lr: float | Tensor, scheduled: bool = False) -> None:
    """A schedule may end a rounding error below 0, which must not stop a run."""
    if isinstance(lr, Tensor):
        check_tensor("lr", lr, (torch.float32, torch.float64), count=1)
        if not lr.is_cpu:
            return
    if not math.isfinite(rate := float(lr)) or (rate < 0 and not scheduled):
        raise ValueError(f"lr must be finite and at least 0, got {rate!r}")


def check_table(name: str, table: Tensor | None, kind: str) -> None:
    """The kernels have the dynamic tables built in. A tensor is compared once, since on a GPU that synchronises."""
    check_tensor(name, table, (torch.float32,), shape=(256,))
    assert table is not None
    mark = kind, 0 if table.is_inference() else table._version
    if _CHECKED_TABLES.get(table) != mark:
        if not torch.allclose(table.cpu(), builtin(kind, torch.device("cpu")), rtol=1e-6, atol=0):
            raise ValueError(f"{name} must be create_dynamic_map(signed={kind == 'signed'}), got another table")
        _CHECKED_TABLES[table] = mark


def check_slots(rule: int, slots: Slots) -> bool:
    """Raises unless the tensors fit each other, and tells whether the kernels can read all of them in place."""
    coded, second, halves = slots.absmax1 is not None, rule <= ADEMAMIX, 1 + (rule == ADEMAMIX)
    for name, wanted in ("state2", second), ("absmax2", coded and second):
        if getattr(slots, name) is not None and not wanted:
            raise ValueError(f"{name} must be None for this rule and bit width, got a tensor")
    stored, nothing = (torch.uint8 if coded else torch.float32,), [None] * len(slots.p)
    columns: list[Any] = [column or nothing for column in slots[:6]]
    for p, g, state1, state2, absmax1, absmax2 in zip(*columns, strict=True):
        check_tensor("a parameter", p, FLOATS)
        device, count, blocks = p.device, p.numel(), -(-p.numel() // BLOCK)
        check_tensor("a gradient", g, FLOATS, device, shape=p.shape)
        check_tensor("state1", state1, stored, device, count=halves * count)
        if second:
            check_tensor("state2", state2, stored, device, count=count)
        if coded:
            check_tensor("absmax1", absmax1, (torch.float32,), device, count=halves * blocks)
        if coded and second:
            check_tensor("absmax2", absmax2, (torch.float32,), device, count=blocks)
    return all(tensor.is_contiguous() and not tensor.is_neg() for column in slots[:6] for tensor in column or ())


def run(
    batch: Batch, contiguous: bool, max_unorm: float, combine: Callable[[Tensor], None] | None = None
) -> Tensor | None:
    """Steps checked slots, which may be empty or strided. If it clips, it returns Σp² and Σw² of those not empty.

    `combine` adds other shards' sums to ours, in place.
    """
    device = batch.slots.p[0].device
    counts = list(map(Tensor.numel, batch.slots.p)) if batch.table is None else batch.table[:, 6].tolist()
    if isinstance(batch.lr, Tensor):
        on_host = batch.lr.is_cpu or batch.lr.device != device
        batch = batch._replace(lr=float(batch.lr) if on_host else batch.lr.float().resolve_neg())
    live = batch.slots if all(counts) else batch.slots.chosen(counts)
    batch = batch._replace(slots=live if contiguous else live.mapped(lambda t: t.resolve_neg().contiguous()))
    kernels = OPS[device]
    squares = clips = None
    if max_unorm:
        squares = (
            kernels.step_squares(batch) if live.p else torch.zeros(0, 2, dtype=widest_float(device), device=device)
        )
        if combine is not None and all(counts):
            combine(squares)
        elif combine is not None:
            squares = _combined(squares, counts, combine)
        ratio = max_unorm * (squares[:, 0] / squares[:, 1]).sqrt()
        clips = torch.where((ratio < 1) & (squares[:, 0] > 0), ratio, 1).float()
    if live.p:
        kernels.step(batch, clips)
    for name in () if contiguous else ("p", "state1", "state2", "absmax1", "absmax2"):
        for original, stepped in zip(getattr(live, name) or (), getattr(batch.slots, name) or (), strict=True):
            if stepped is not original:
                original.copy_(stepped)
    return squares


def _combined(squares: Tensor, live: list[int], combine: Callable[[Tensor], None]) -> Tensor:
    """A shard that is empty here need not be on other ranks, so it takes part with zeros."""
    rows = iter(squares)
    combine(every := torch.stack([next(rows) if held else squares.new_zeros(2) for held in live]))
    return torch.stack([row for row, held in zip(every, live, strict=True) if held]) if len(squares) else squares


def seed_of(step: int, index: int) -> int:
    """The seed of stochastic rounding. It depends on nothing else, so replicas agree and a resumed run repeats."""
    mixed = (step * 0x9E3779B97F4A7C15 + index * 0xD1B54A32D192ED03) % 2**64
    return (mixed ^ mixed >> 29) * 0xBF58476D1CE4E5B9 % 2**64 >> 33
