"""An optimizer step as kernels see it: one of five rules, its coefficients, and the tensors it applies to."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

BLOCK = 256  # values that share a scale in an 8-bit state
ADAM, ADEMAMIX, MOMENTUM, LION, RMS = range(5)
RULES = {
    "adam": ADAM,
    "lamb": ADAM,
    "ademamix": ADEMAMIX,
    "momentum": MOMENTUM,
    "lars": MOMENTUM,
    "lion": LION,
    "rmsprop": RMS,
    "adagrad": RMS,
}
CLIPPED = ("adam", "lamb", "momentum", "lars", "rmsprop")  # the names that take max_unorm


class Coefficients(NamedTuple):
    """With g = grad_scale·grad + coupled·p, a step is p ← p·(1 − lr·decoupled) − lr·rate·clip·w.

    Write Eᵢ(s, x) for keepᵢ·s + takeᵢ·x. Then, in this order:

        ADAM      m ← E₁(m, g)    v ← E₂(v, g²)                         w = m / (√v + eps)
        ADEMAMIX  m ← E₁(m, g)    v ← E₂(v, g²)    slow ← E₃(slow, g)   w = (m + mix·slow) / (√v + eps)
        MOMENTUM  m ← E₁(m, g)    w = E₂(m, g)
        LION      w = sign E₁(m, g)    m ← E₂(m, g)
        RMS       v ← E₁(v, g²)   w = g / (√v + eps)
    """

    grad_scale: float
    coupled: float
    decoupled: float
    rate: float
    eps: float
    keep1: float
    take1: float
    keep2: float
    take2: float
    keep3: float
    take3: float
    mix: float


class Settings(NamedTuple):
    """A step's hyperparameters, but for the learning rate."""

    beta1: float
    beta2: float
    beta3: float
    alpha: float
    eps: float
    weight_decay: float
    gnorm_scale: float
    max_unorm: float
    nesterov: bool = False
    bias_correction: bool = True
    adam_w_mode: bool = True

    def check(self, name: str) -> None:
        for field in ("beta1", "beta2", "beta3"):
            if not 0 <= (beta := getattr(self, field)) < 1:
                raise ValueError(f"{field} must be at least 0 and below 1, got {beta!r}")
        for field in ("alpha", "eps", "weight_decay", "max_unorm"):
            if not 0 <= (value := getattr(self, field)) < math.inf:
                raise ValueError(f"{field} must be finite and at least 0, got {value!r}")
        unused = [] if name == "ademamix" else ["beta3", "alpha"]
        unused += {"rmsprop": ["beta2"], "adagrad": ["beta1", "beta2"]}.get(name, [])
        for field in unused if name in CLIPPED else [*unused, "max_unorm"]:
            if getattr(self, field):
                raise ValueError(f"{field} must be 0, since {name} has no use for it, got {getattr(self, field)!r}")
        if self.nesterov and (self.beta2 or not self.beta1):
            raise ValueError(f"nesterov needs momentum and no dampening, got {self.beta1!r} and {self.beta2!r}")

    def coefficients(self, name: str, step: int) -> Coefficients:
        rule, (b1, b2, b3) = RULES[name], self[:3]
        averages, c1, c2 = (b1, 1 - b1, b2, 1 - b2), 1.0, 1.0
        if rule in (ADAM, ADEMAMIX) and self.bias_correction:
            c1, c2 = 1 - b1**step, math.sqrt(1 - b2**step)
        elif rule == MOMENTUM:  # beta2 is the dampening
            keep, take = (b1, 1 - b2) if step > 1 else (0, 1)
            averages = (keep, take, b1, 1) if self.nesterov else (keep, take, 1, 0)
        elif name == "adagrad":
            averages = 1, 1, 0, 0
        decay = (
            (self.weight_decay, 0.0) if rule in (MOMENTUM, RMS) or not self.adam_w_mode else (0.0, self.weight_decay)
        )
        numbers = self.gnorm_scale, *decay, c2 / c1, self.eps * c2, *averages, b3, 1 - b3, self.alpha * c1
        return Coefficients(*map(float, numbers))


class Slots(NamedTuple):
    """Parameters, their gradients and their states, as lists of one length; None for what the rule or bit width lacks.

    States are codes if they have scales, and otherwise float32.
    """

    p: list[Tensor]
    g: list[Tensor]
    state1: list[Tensor]  # m, or the v of RMS. For ADEMAMIX m and then slow, each with scales of its own
    state2: list[Tensor] | None
    absmax1: list[Tensor] | None
    absmax2: list[Tensor] | None
    seeds: list[int] | None  # of stochastic rounding

    def mapped(self, function: Callable[[Tensor], Tensor]) -> "Slots":
        return Slots._make([*(column and list(map(function, column)) for column in self[:6]), self.seeds])

    def chosen(self, flags: Sequence[object]) -> "Slots":
        return Slots._make(column and list(itertools.compress(column, flags)) for column in self)

    def table(self) -> np.ndarray:
        """Nine integers a slot, as kernels read them: six addresses and the count. `Batch.tiled` adds the last two."""
        table = np.zeros((len(self.p), 9), np.int64)
        for i, column in enumerate(self[:6]):
            table[:, i] = list(map(Tensor.data_ptr, column)) if column else 0
        table[:, 6] = list(map(Tensor.numel, self.p))
        return table


class Batch(NamedTuple):
    """A step on slots that share a device and dtypes. Their tensors are contiguous and not empty."""

    rule: int
    coefficients: Coefficients
    lr: float | Tensor
    skip_zeros: bool
    slots: Slots
    table: np.ndarray | None = None  # `slots.table()` of an earlier step, if only the gradients can have moved since

    def tiled(self, tile: int) -> tuple[np.ndarray, int]:
        """The table with each slot's seed and first tile, and the count of all tiles."""
        table = self.slots.table() if self.table is None else self.table.copy()
        table[:, 1], table[:, 7] = list(map(Tensor.data_ptr, self.slots.g)), self.slots.seeds or 0
        ends = (-(-table[:, 6] // tile)).cumsum()
        table[1:, 8] = ends[:-1]
        return table, int(ends[-1])
