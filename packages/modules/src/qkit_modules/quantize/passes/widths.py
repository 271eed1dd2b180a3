"""Spends a fractional number of bits: whole widths for each layer, with that mean."""

import itertools
import math
from collections.abc import Mapping, Sequence

# One more bit divides the squared error by 4 in theory, and by 3.6 to 3.8 in our codes.
_GAIN_PER_BIT = 3.7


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
