"""Checks the tensors of an optimizer step and runs it. The classes and the functions both come through here."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from ._checks import FLOATS, check_tensor
from ._ops import forms_for
from ._rules import ADAM, ADEMAMIX, BLOCK, Batch, Slot
from ._tables import builtin

_CHECKED_TABLES = WeakTensorKeyDictionary()


def check_lr(lr: float | Tensor) -> None:
    if isinstance(lr, Tensor):
        check_tensor("lr", lr, (torch.float32, torch.float64), count=1)
    if (not isinstance(lr, Tensor) or lr.is_cpu) and not 0 <= lr < float("inf"):
        raise ValueError(f"lr must be finite and at least 0, got {float(lr)!r}")


def check_table(name: str, table: Tensor | None, kind: str) -> None:
    """The kernels have the dynamic tables built in. A tensor is compared once, since on a GPU that synchronises."""
    check_tensor(name, table, (torch.float32,), shape=(256,))
    assert table is not None
    mark = kind, 0 if table.is_inference() else table._version
    if _CHECKED_TABLES.get(table) != mark:
        if not torch.allclose(table.cpu(), builtin(kind, torch.device("cpu")), rtol=1e-6, atol=0):
            raise ValueError(f"{name} must be create_dynamic_map(signed={kind == 'signed'}), got another table")
        _CHECKED_TABLES[table] = mark


def check_slot(rule: int, slot: Slot) -> bool:
    """Raises unless the tensors fit each other, and tells whether all are contiguous. Runs per tensor and step."""
    p, g, state1, state2, absmax1, absmax2, _ = slot
    device, count = p.device, p.numel()
    if p.dtype not in FLOATS or g.dtype not in FLOATS or g.is_sparse or g.shape != p.shape or g.device != device:
        check_tensor("a parameter", p, FLOATS)
        check_tensor("a gradient", g, FLOATS, device, shape=p.shape)
    halves, blocks = 1 + (rule == ADEMAMIX), -(-count // BLOCK)
    second, coded = rule in (ADAM, ADEMAMIX), absmax1 is not None
    stored = torch.uint8 if coded else torch.float32
    contiguous = p.is_contiguous() and g.is_contiguous()
    for name, tensor, wanted, dtype, size in (
        ("state1", state1, True, stored, halves * count),
        ("state2", state2, second, stored, count),
        ("absmax1", absmax1, coded, torch.float32, halves * blocks),
        ("absmax2", absmax2, coded and second, torch.float32, blocks),
    ):
        if wanted:
            if tensor is None or tensor.dtype is not dtype or tensor.numel() != size or tensor.device != device:
                check_tensor(name, tensor, (dtype,), device, count=size)
            contiguous = contiguous and tensor is not None and tensor.is_contiguous()
        elif tensor is not None:
            raise ValueError(f"{name} must be None for this rule and bit width, got a tensor")
    return contiguous


def run(
    batch: Batch, contiguous: bool, max_unorm: float, combine: Callable[[Tensor], None] | None = None
) -> Tensor | None:
    """Steps checked slots, which may be empty or strided. If it clips, it returns Σp² and Σw² of each.

    `combine` adds other shards' sums to ours, in place.
    """
    slots, device = batch.slots, batch.slots[0].p.device
    if isinstance(batch.lr, Tensor):
        on_host = batch.lr.is_cpu or batch.lr.device != device
        batch = batch._replace(lr=float(batch.lr) if on_host else batch.lr.float())
    live = [i for i, slot in enumerate(slots) if slot.p.numel()]
    staged = [slots[i] if contiguous else _contiguous(slots[i]) for i in live]
    batch, forms = batch._replace(slots=staged), forms_for(device)
    squares = clips = None
    if max_unorm:
        squares = torch.zeros(len(slots), 2, dtype=torch.float64, device=device)
        if live:
            squares[slice(None) if len(live) == len(slots) else live] = forms.step_squares(batch)
        if combine is not None:
            combine(squares)
        ratio = max_unorm * (squares[:, 0] / squares[:, 1]).sqrt()
        clips = torch.where((ratio < 1) & (squares[:, 0] > 0), ratio, 1).float()
        clips = clips if len(live) == len(slots) else clips[live]
    if live:
        forms.step(batch, clips)
    for i, copy in () if contiguous else zip(live, staged, strict=True):
        for field in (0, 2, 3, 4, 5):
            if copy[field] is not slots[i][field]:
                slots[i][field].copy_(copy[field])  # type: ignore[union-attr, arg-type]
    return squares


def _contiguous(slot: Slot) -> Slot:
    return Slot._make(field.contiguous() if isinstance(field, Tensor) else field for field in slot)


def seed_of(step: int, index: int) -> int:
    """The seed of stochastic rounding. It depends on nothing else, so replicas agree and a resumed run repeats."""
    mixed = (step * 0x9E3779B97F4A7C15 + index * 0xD1B54A32D192ED03) % 2**64
    return (mixed ^ mixed >> 29) * 0xBF58476D1CE4E5B9 % 2**64 >> 33
