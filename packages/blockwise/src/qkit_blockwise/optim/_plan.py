"""Sorts a group's parameters into batches for the kernels, and checks them.

A look at a tensor takes Python about 0.1 µs, and a full check takes dozens for each parameter: with hundreds of them,
longer than a GPU's whole step. So a group's last plan is used again while a much cheaper *mark* stays the same.
"""

import operator
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._rules import Slots
from .._step import check_slots
from . import _state

State = dict[str, Any]
_BYTES, _DTYPE = operator.attrgetter("nbytes"), operator.attrgetter("dtype")


class Part(NamedTuple):
    """Checked parameters that are alike. It holds no tensor, so that remembering it keeps none alive."""

    members: list[int]
    contiguous: bool
    mark: list[Any] | None
    table: np.ndarray | None  # as `Slots.table`, if the kernels can take the tensors as they are


def _slots(members: list[int], ps: list[Tensor], gs: list[Tensor], states: list[State]) -> Slots:
    states = [states[i] for i in members]
    columns = [[state.get(key) for state in states] if key in states[0] else None for key in Slots._fields[2:6]]
    return Slots._make([[ps[i] for i in members], [gs[i] for i in members], *columns, None])


def _mark(slots: Slots) -> list[Any] | None:
    """All that the kernels rely on. An address implies a device, but those of gradients may change at every step."""
    try:
        return [
            *(list(map(Tensor.data_ptr, column)) for column in (slots.p, *slots[2:6]) if column),
            *(list(map(_BYTES, column)) for column in slots[:6] if column),
            *(
                list(map(look, column))
                for column in slots[:2]
                for look in (_DTYPE, Tensor.is_contiguous, Tensor.is_neg)
            ),
            [g.device for g in slots.g],
        ]
    except (TypeError, RuntimeError):  # not a tensor, or a sparse one: the check will say so
        return None


def repeat(
    parts: list[Part], ps: list[Tensor], gs: list[Tensor], states: list[State]
) -> list[tuple[Part, Slots]] | None:
    """The same parts with today's tensors, or None if anything has changed."""
    plan = []
    for part in parts:
        if part.mark is None or len({states[i]["step"] for i in part.members}) > 1:
            return None
        if _mark(slots := _slots(part.members, ps, gs, states)) != part.mark:
            return None
        plan.append((part, slots))
    return plan


def make(
    rule: int, ps: list[Tensor], gs: list[Tensor], states: list[State], overrides: list[Any]
) -> list[tuple[Part, Slots]]:
    """Parts, each with its tensors; for DTensors, this rank's shards. Every rank makes the same parts."""
    alike = defaultdict(list)
    for i, (p, g, state, override) in enumerate(zip(ps, gs, states, overrides, strict=True)):
        ragged = p.numel() % 16 > 0  # one such tensor would keep its whole launch from using wide loads
        sharding = _state.sharding(p)
        alike[p.device, p.dtype, g.dtype, state["step"], "absmax1" in state, ragged, sharding, repr(override)].append(i)
    plan = []
    for members in alike.values():
        slots, mark, table = _slots(members, ps, gs, states), None, None
        if sharded := _state.is_sharded(slots.p[0]):
            slots = _state.local_slots(slots)
        contiguous = check_slots(rule, slots)
        if not sharded:
            mark = _mark(slots)
        if contiguous and all(map(torch.numel, slots.p)):
            table = slots.table()
        plan.append((Part(members, contiguous, mark, table), slots))
    return plan
