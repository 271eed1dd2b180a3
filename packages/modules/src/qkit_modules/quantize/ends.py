"""Decides how the two ends of a model are stored: its tables of embeddings, and its output head."""

import functools
import math
from collections.abc import Collection, Mapping
from typing import NamedTuple

from ..formats import WeightFormat
from .recipe import AUTO, DENSE, END_FORMAT, Choice, Recipe

BY_RECIPE = "left out by --include, --exclude or the recipe"
TOO_SMALL = "too small: packed, it would take more than 16 bits a weight"

_BY_RULE = "by its rule"  # a head that a pattern names is a linear layer like any other
# Every token's logits pass through the head, so it takes two bits more than the layers.
_HEAD_EXTRA = 2
Wish = int | str | None  # a width, DENSE, AUTO or _BY_RULE; None if nothing asks for it


class End(NamedTuple):
    """One that could be packed, unless there is an `objection`."""

    name: str
    shape: tuple[int, int]
    objection: str | None


class Packing(NamedTuple):
    """`choice` is there if a size may change the width. `by_rule` means that the recipe's own format was taken."""

    format: WeightFormat
    choice: Choice | None = None
    by_rule: bool = False


def _wish(recipe: Recipe, end: End, setting: int | str | None, named: Wish) -> Wish:
    if recipe.leaves_out(end.name):
        return DENSE
    return setting if isinstance(setting, int) or named is None else named


def _packing(recipe: Recipe, end: End, wish: Wish, is_table: bool, extra: int) -> Packing | str:
    option = "--embedding-bits" if is_table else "--head-bits"
    if wish is None:
        return f"it is packed only if {option} or a pattern asks"
    if wish == DENSE:
        why = f"format {recipe.format} keeps it dense" if recipe.container and is_table else "16 bits were asked for"
        return BY_RECIPE if recipe.leaves_out(end.name) else why
    if end.objection:
        return end.objection
    if wish == _BY_RULE:
        format = recipe.format_for(end.name, end.shape)
        assert format is not None
        packing = Packing(format, by_rule=True)
    else:
        at_width, widest = functools.partial(recipe.end_format, end.name, is_table), max(END_FORMAT.widths)
        width = wish if isinstance(wish, int) else min(math.ceil(recipe.bits_for(end.name)) + extra, widest)
        packing = Packing(
            at_width(end.shape, width), Choice(END_FORMAT.widths, at_width, None) if wish == AUTO else None
        )
    return packing if packing.format.nbytes < 2 * math.prod(end.shape) else TOO_SMALL


def plan_ends(
    recipe: Recipe, tables: Collection[End], head: End | None, tied_to: End | None, layers: Collection[str]
) -> Mapping[str, Packing | str | None]:
    """For each end, how it is packed or why it stays dense. A head that shares its table's packed weights gets None.

    A pattern that also matches one of the `layers`, such as "*", does not ask for a table.
    """
    wishes: dict[str, Wish] = {}
    for end in tables:
        named = math.ceil(recipe.bits_for(end.name)) if recipe.singles_out(end.name, layers) else None
        wishes[end.name] = DENSE if recipe.container else _wish(recipe, end, recipe.embedding_bits, named)
    if head:
        wishes[head.name] = _wish(recipe, head, recipe.head_bits, _BY_RULE if recipe.names(head.name) else None)
    decided: dict[str, Packing | str | None] = {
        end.name: _packing(recipe, end, wishes[end.name], True, 0) for end in tables
    }
    if head:
        decided[head.name] = _packing(recipe, head, wishes[head.name], False, _HEAD_EXTRA)
    if not (head and tied_to) or recipe.container:
        return decided

    # A tied pair is stored once, at the width that was given for either, unless each has a width of its own.
    pair = [wishes[tied_to.name], wishes[head.name]]
    own = decided[head.name]
    if pair[1] == _BY_RULE and pair[0] is not None and isinstance(own, Packing):
        is_shareable = isinstance(own.format, END_FORMAT) and not recipe.bits_for(head.name) % 1
        pair[1] = int(recipe.bits_for(head.name)) if is_shareable else _BY_RULE
    given = {wish for wish in pair if wish not in (None, AUTO)} or {wish for wish in pair if wish}
    if len(given) != 1 or _BY_RULE in given:
        return decided
    if head.objection or tied_to.objection:  # packing the other one alone would only add bytes
        unasked = [end for end in (head, tied_to) if wishes[end.name] == AUTO and not end.objection]
        return decided | {end.name: "it is tied to a matrix that stays dense" for end in unasked}
    shared = _packing(recipe, tied_to, given.pop(), True, _HEAD_EXTRA)
    if isinstance(shared, str) and recipe.leaves_out(head.name):
        shared = BY_RECIPE
    return decided | {tied_to.name: shared, head.name: shared if isinstance(shared, str) else None}
