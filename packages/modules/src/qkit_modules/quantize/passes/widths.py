"""Gives each layer the whole width that serves the model best, within a size or a fractional mean of bits."""

from collections import Counter
from collections.abc import Mapping

import numpy as np

from .state import Run
from .trial import predicted_divergences

Options = Mapping[str, Mapping[int, float]]  # a number for each layer and width

_GAP = 1e-3  # the choice may cost this share more than the best, which is far below the error of the costs


def cheapest(costs: Options, sizes: Options, limit: float) -> dict[str, int]:
    """The widths with the least sum of `costs` whose `sizes` sum to at most `limit`. The narrowest must fit."""
    from scipy import optimize, sparse  # it takes a second to import, and few jobs need it

    pairs = [(name, width) for name in sizes for width in sizes[name]]
    layer = {name: i for i, name in enumerate(sizes)}
    one_each = sparse.csr_array((np.ones(len(pairs)), ([layer[name] for name, _ in pairs], np.arange(len(pairs)))))
    least = {name: min(sizes[name].values()) for name in sizes}
    extra, room = np.array([sizes[name][width] - least[name] for name, width in pairs]), limit - sum(least.values())
    # The solver's tolerances are absolute, so both sums are brought near 1000. Layers that cost nothing still widen.
    cost, unit = np.array([costs[name][width] for name, width in pairs]), max(room, 1) / 1000
    even = np.interp(room, (0, max(sum(max(sizes[n].values()) - least[n] for n in sizes), 1)), (0, 1))
    usual = sum(sorted(costs[n][w] for w in sizes[n])[int((1 - even) * (len(sizes[n]) - 1))] for n in sizes)
    cost = 1000 * cost / (usual or 1) - 1e-3 * np.array([width for _, width in pairs])
    slack = 0.0
    while True:
        limits = [
            optimize.LinearConstraint(one_each, 1, 1),
            optimize.LinearConstraint(extra / unit, ub=(room - slack) / unit),
        ]
        result = optimize.milp(cost, constraints=limits, integrality=1, bounds=(0, 1), options={"mip_rel_gap": _GAP})
        if extra[chosen := result.x > 0.5].sum() <= room:
            return dict(pair for pair, taken in zip(pairs, chosen, strict=True) if taken)
        slack = min(2 * slack + 1e-6 * unit, room)  # those tolerances let it pass the limit by a hair


def _chosen(run: Run) -> dict[str, int]:
    plan, costs, widths = run.plan, predicted_divergences(run), dict[str, int]()
    for bits in dict.fromkeys(choice.mean for choice in plan.choices.values()):
        group = {name: choice for name, choice in plan.choices.items() if choice.mean == bits}
        if bits is None:
            widths |= cheapest(costs, {name: plan.bytes_by_width(name) for name in group}, run.room)
        else:
            sizes = {name: {width: width * plan.sizes[name] for width in group[name].widths} for name in group}
            widths |= cheapest(costs, sizes, bits * sum(plan.sizes[name] for name in group))
    return widths


def choose_widths(run: Run) -> None:
    if not run.plan.choices:
        return
    if "widths" not in run.store:
        run.store.put("widths", {}, _chosen(run))
    weights = Counter[int]()
    for name, bits in run.store.get("widths")[1].items():
        run.plan.formats[name] = run.plan.choices[name].format(run.plan.formats[name].shape, bits)
        weights[bits] += run.plan.sizes[name]
    shares = ", ".join(f"{count / weights.total():.0%} at {bits}" for bits, count in sorted(weights.items()))
    mean = sum(bits * count for bits, count in weights.items()) / weights.total()
    run.remarks["Widths"] = f"a mean of {mean:.3f} bits: {shares}"
