"""Spends a fractional number of bits: whole widths for each layer, with that mean."""

import dataclasses
import functools
import itertools
import math
from collections import Counter
from collections.abc import Mapping, Sequence

from ...formats import QuantizedWeight
from ..calibration.gradients import costs_of
from .packer import layers_of, stand_in
from .rounding import quantize_blocks
from .state import Run

# One more bit divides the squared error by 4 in theory, and by 3.6 to 3.8 in our codes.
_GAIN_PER_BIT = 3.7
_TRIAL_TOKENS = 8192


def spend(bits: float, widths: Sequence[int], sizes: Mapping[str, int], costs: Mapping[str, float]) -> dict[str, int]:
    """Each layer's width, from its number of weights and what its error costs at any one width.

    A layer gets at most one bit less or more than the two widths round `bits`. It goes below 2 only if `bits` does,
    since such codes are slow and their error no longer follows the rule above.
    """
    least = max(math.floor(bits) - (bits >= 3), min(widths))
    most = min(math.ceil(bits) + 1, max(widths))
    worth = {name: (cost if math.isfinite(cost) else 0) / sizes[name] for name, cost in costs.items()}
    chosen, left = dict.fromkeys(sizes, least), (bits - least) * sum(sizes.values())
    steps = itertools.product(range(least, most), sizes)
    for width, name in sorted(steps, key=lambda step: -worth[step[1]] / _GAIN_PER_BIT ** step[0]):
        if chosen[name] == width and sizes[name] <= left:
            chosen[name], left = width + 1, left - sizes[name]

    # With few layers, what is left may be much: take the nearest that one more step, or one exchange, reaches.
    if left > 0.002 * bits * sum(sizes.values()):
        by_worth = sorted(sizes, key=lambda name: worth[name] / _GAIN_PER_BIT ** chosen[name])
        ups = {sizes[name]: name for name in by_worth if chosen[name] < most}
        downs = {sizes[name]: name for name in reversed(by_worth) if chosen[name] > least}
        up, down = min(itertools.product([0, *ups], [0, *downs]), key=lambda pair: abs(left - pair[0] + pair[1]))
        chosen |= {name: chosen[name] + change for name, change in ((ups.get(up), 1), (downs.get(down), -1)) if name}
    return chosen


def _measured_widths(run: Run) -> dict[str, int]:
    """Quantizes the model quickly at the lower width, and measures what each layer's error costs."""
    budgets, windows = run.plan.budgets, run.windows[:: max(run.windows.numel() // _TRIAL_TOKENS, 1)]
    quick = {
        name: run.recipe.at_width(name, f.shape, int(budgets[name]), quickly=True)
        for name, f in run.plan.formats.items()
        if name in budgets
    }
    layers = {module: names for module, names in layers_of(run.model, run.plan).items() if budgets.keys() & names}
    formats = {name: quick.get(name, run.plan.formats[name]) for names in layers.values() for name in names}
    plan, packed = dataclasses.replace(run.plan, formats=formats), dict[str, QuantizedWeight]()
    for done, (_, block) in enumerate(quantize_blocks(run.model, plan, windows, run.seed, (), run.load, run.ranks), 1):
        packed |= block
        run.progress("Trying each layer", done, len(plan.blocks))
    stand_ins = {module: stand_in(module, names, packed) for module, names in layers.items()}
    measured = costs_of(
        run.model, stand_ins, windows, run.seed, functools.partial(run.progress, "Weighing their errors")
    )
    costs = {  # the two stacks of experts are measured together
        name: measured[module] * packed[name].error / (sum(packed[each].error for each in names) or 1)
        for module, names in layers.items()
        for name in names
    }
    widths: dict[str, int] = {}
    for bits in set(budgets.values()):
        sizes = {name: plan.sizes[name] for name in budgets if budgets[name] == bits}
        widths |= spend(bits, quick[next(iter(sizes))].widths, sizes, {name: costs[name] for name in sizes})
    return widths


def choose_widths(run: Run) -> None:
    """Needs the whole model."""
    if not run.plan.budgets:
        return
    if "widths" not in run.store:
        with run.whole_model():
            run.store.put("widths", {}, _measured_widths(run))
    weights = Counter[int]()
    for name, bits in run.store.get("widths")[1].items():
        run.plan.formats[name] = run.recipe.at_width(name, run.plan.formats[name].shape, bits)
        weights[bits] += run.plan.sizes[name]
    shares = ", ".join(f"{count / weights.total():.0%} at {bits}" for bits, count in sorted(weights.items()))
    mean = sum(bits * count for bits, count in weights.items()) / weights.total()
    run.remarks["Widths"] = f"a mean of {mean:.3f} bits: {shares}"
