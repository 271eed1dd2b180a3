"""The stages of quantizing a model. Each leaves its result in a store, and is skipped if that is already there."""

import contextlib
import dataclasses
import functools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from ...formats import QuantizedWeight, format_named
from ...hf.experts import is_experts
from ...hf.structure import Plan
from ..calibration.gradients import costs_of, output_sensitivities
from ..calibration.tokens import Progress
from ..ranks import Ranks
from ..recipe import Recipe
from ..work import Store
from .packer import Packer, layers_of, stand_in
from .recovery import recover
from .rounding import quantize_blocks
from .sequential import quantize_in_order
from .widths import spend

_TRIAL_TOKENS = 8192


def _entry(packed: Mapping[str, QuantizedWeight]) -> tuple[dict[str, Tensor], dict[str, Any]]:
    tensors = {f"{name}/{key}": tensor for name, weight in packed.items() for key, tensor in weight.tensors.items()}
    return tensors, {name: (w.format.name, w.format.to_dict(), w.error, w.note) for name, w in packed.items()}


def _layers(tensors: Mapping[str, Tensor], record: Mapping[str, Any]) -> dict[str, QuantizedWeight]:
    packed = {
        name: QuantizedWeight(format_named(kind).from_dict(settings), {}, error, note)
        for name, (kind, settings, error, note) in record.items()
    }
    for place, tensor in tensors.items():
        if "/" in place:
            name, _, key = place.rpartition("/")
            packed[name].tensors[key] = tensor
    return packed


@dataclasses.dataclass
class Stages:
    """
    Attributes:
        windows: Tokens to calibrate on, [count, length]; None if no format needs them.
        load: Called before a block's weights are read.
    """

    model: Any
    plan: Plan
    recipe: Recipe
    windows: Any
    seed: int
    store: Store
    progress: Progress = lambda *_: None
    load: Callable[[nn.Module], None] = lambda block: None
    ranks: Ranks = dataclasses.field(default_factory=Ranks)

    @property
    def thorough(self) -> bool:
        return self.recipe.effort == "best" and self.plan.calibrates

    def _step(self, stage: str) -> Callable[[int, int], None]:
        return functools.partial(self.progress, stage)

    def _some(self, tokens: int) -> Tensor:
        return self.windows[:: max(self.windows.numel() // tokens, 1)]

    def _block(self, place: int) -> dict[str, QuantizedWeight]:
        packed = _layers(*self.store.get(f"block-{place}"))
        return {name: weight.to(self.model.device, copy=True) for name, weight in packed.items()}

    def _spent(self) -> dict[str, int]:
        """Quantizes the model quickly at the lower width, and measures what each layer's error costs."""
        budgets, windows, packed = self.plan.budgets, self._some(_TRIAL_TOKENS), dict[str, QuantizedWeight]()
        quick = {
            name: type(f).plan(f.shape, int(budgets[name]), "fast")
            for name, f in self.plan.formats.items()
            if name in budgets
        }
        plan = dataclasses.replace(self.plan, formats=self.plan.formats | quick)
        layers = {module: names for module, names in layers_of(self.model, plan).items() if budgets.keys() & names}
        plan = dataclasses.replace(
            plan, formats={name: plan.formats[name] for each in layers.values() for name in each}
        )
        blocks = quantize_blocks(self.model, plan, windows, self.seed, (), self.load, self.ranks)
        for done, (_, block) in enumerate(blocks, 1):
            packed |= block
            self.progress("Trying each layer", done, len(plan.blocks))
        stand_ins = {module: stand_in(module, names, packed) for module, names in layers.items()}
        measured = costs_of(self.model, stand_ins, windows, self.seed, self._step("Weighing their errors"))
        costs = {  # the two stacks of experts are measured together
            name: measured[module] * packed[name].error / (sum(packed[each].error for each in names) or 1)
            for module, names in layers.items()
            for name in names
        }
        widths: dict[str, int] = {}
        for bits in set(budgets.values()):
            sizes = {name: self.plan.sizes[name] for name in budgets if budgets[name] == bits}
            widths |= spend(bits, quick[next(iter(sizes))].widths, sizes, {name: costs[name] for name in sizes})
        return widths

    def spend_budgets(self) -> None:
        """Needs the whole model, unless the store has "widths"."""
        if self.plan.budgets:
            if "widths" not in self.store:
                self.store.put("widths", {}, self._spent())
            for name, bits in self.store.get("widths")[1].items():
                self.plan.formats[name] = self.recipe.at_width(name, self.plan.formats[name].shape, bits)

    def measure_sensitivities(self) -> None:
        """Needs the whole model, unless the store has "sensitivities"."""
        if "sensitivities" in self.store:
            return
        names = {
            module: name
            for module, (name, *_) in layers_of(self.model, self.plan).items()
            if not is_experts(module) and self.plan.formats[name].calibrates
        }
        step = self._step("Measuring sensitivity")
        found = output_sensitivities(self.model, list(names), self.windows[::2], self.seed, step) if names else {}
        for place, block in enumerate(self.plan.blocks):
            self.store.put(f"sensitivities-{place}", {names[m]: found.pop(m) for m in block.modules() if m in found})
        self.store.put("sensitivities", {})

    def _sensitivities(self, place: int) -> dict[str, Tensor]:
        tensors = self.store.get(f"sensitivities-{place}")[0] if "sensitivities" in self.store else {}
        return {name: tensor.to(self.model.device, copy=True) for name, tensor in tensors.items()}

    def quantize(self) -> None:
        """Needs one block at a time."""
        places = range(len(self.plan.blocks))
        finished = {p: functools.partial(self._block, p) for p in places if f"block-{p}" in self.store}
        self.progress("Quantizing blocks", len(finished), len(places))
        if len(finished) == len(places):
            return
        if self.thorough:
            packer = Packer(self.model, self.plan, self.seed, self.ranks)
            blocks: Any = quantize_in_order(packer, self.windows, finished, self._sensitivities, self.load)
        else:
            blocks = quantize_blocks(self.model, self.plan, self.windows, self.seed, finished, self.load, self.ranks)
        with contextlib.closing(blocks):
            for done, (place, packed) in enumerate(blocks, len(finished) + 1):
                self.store.put(f"block-{place}", *_entry(packed))
                self.progress("Quantizing blocks", done, len(places))

    def recover(self) -> None:
        """Needs the whole model, unless the store has "recovery"."""
        if "recovery" not in self.store:
            packed = {name: w for place in range(len(self.plan.blocks)) for name, w in self._block(place).items()}
            tuned, norms, scores = recover(self.model, packed, self.windows, self._step("Recovering"))
            changed = {
                f"{name}/{key}": tensor
                for name, weight in tuned.items()
                for key, tensor in weight.tensors.items()
                if tensor is not packed[name].tensors[key]
            }
            self.store.put("recovery", changed | norms, scores)

    def _recovered(self) -> dict[str, Tensor]:
        return self.store.get("recovery")[0] if "recovery" in self.store else {}

    def blocks(self) -> Iterator[dict[str, QuantizedWeight]]:
        """The finished layers, a block at a time."""
        tuned = self._recovered()
        for place in range(len(self.plan.blocks)):
            tensors, record = self.store.get(f"block-{place}")
            yield _layers({key: tuned.get(key, tensor) for key, tensor in tensors.items()}, record)

    def norms(self) -> dict[str, Tensor]:
        """The dense tensors that recovery changed."""
        return {name: tensor for name, tensor in self._recovered().items() if "/" not in name}

    def remarks(self) -> dict[str, str]:
        found = {}
        if self.plan.budgets:
            weights, total = Counter[int](), sum(self.plan.sizes[name] for name in self.plan.budgets)
            for name, width in self.store.get("widths")[1].items():
                weights[width] += self.plan.sizes[name]
            shares = ", ".join(f"{count / total:.0%} at {width}" for width, count in sorted(weights.items()))
            found["Widths"] = f"a mean of {sum(w * count for w, count in weights.items()) / total:.3f} bits: {shares}"
        if "recovery" in self.store:
            before, after = self.store.get("recovery")[1]
            gain = f"lowered the KL divergence from {before:.4f} to {after:.4f}"
            found["Recovery"] = gain if after < before else "did not help, and was undone"
        elif self.thorough:
            found["Recovery"] = "left out, as was the outputs' sensitivity: both need the whole model in memory"
        return found
