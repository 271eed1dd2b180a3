"""What the passes share: the model, the plan, and the store in which each leaves its result."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from ...formats import QuantizedWeight, format_named
from ...hf.stream import Stream
from ..calibration.tokens import Progress, held_back
from ..plan import Plan
from ..ranks import Ranks
from ..recipe import Recipe
from ..work import Store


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
class Run:
    """One model on its way through the passes.

    Attributes:
        windows: Tokens to calibrate on, [count, length]; None if no format needs them.
        held_back: At the best effort, some of those given, which only judge the recovery.
        stream: What brings the model's blocks from disk; None if they are all in memory.
        fits_twice: Whether there is room for the whole model, with its packed layers and a backward pass.
        room: The bytes that a size leaves for the layers whose width it decides.
        costs: By each layer's name, what `output_costs` measured.
        remarks: What the optional passes did, by a label for each.
    """

    model: Any
    plan: Plan
    recipe: Recipe
    windows: Any
    seed: int
    store: Store
    progress: Progress = lambda *_: None
    stream: Stream | None = None
    ranks: Ranks = dataclasses.field(default_factory=Ranks)
    fits_twice: bool = True
    room: int = 0
    costs: dict[str, Tensor] = dataclasses.field(default_factory=dict)
    remarks: dict[str, str] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.is_best:
            self.windows, self.held_back = held_back(self.windows)

    @property
    def is_best(self) -> bool:
        return self.recipe.effort == "best" and self.plan.calibrates

    @property
    def places(self) -> range:
        """One for each of the plan's blocks, and then for each of its tables."""
        return range(len(self.plan.blocks) + len(self.plan.tables))

    def load(self, block: nn.Module) -> None:
        """To be called before a block's weights are read."""
        if self.stream:
            self.stream.load(block)

    def whole_model(self) -> contextlib.AbstractContextManager[None]:
        return self.stream.whole() if self.stream else contextlib.nullcontext()

    def keep_block(self, place: int, packed: Mapping[str, QuantizedWeight]) -> None:
        self.store.put(f"block-{place}", *_entry(packed))

    def block(self, place: int) -> dict[str, QuantizedWeight]:
        """As it was rounded, on the model's device."""
        packed = _layers(*self.store.get(f"block-{place}"))
        return {name: weight.to(self.model.device, copy=True) for name, weight in packed.items()}

    def _recovered(self) -> dict[str, Tensor]:
        return self.store.get("recovery")[0] if "recovery" in self.store else {}

    def blocks(self) -> Iterator[dict[str, QuantizedWeight]]:
        """The finished layers, a block at a time."""
        tuned = self._recovered()
        for place in self.places:
            tensors, record = self.store.get(f"block-{place}")
            yield _layers({key: tuned.get(key, tensor) for key, tensor in tensors.items()}, record)

    def norms(self) -> dict[str, Tensor]:
        """The dense tensors that recovery changed."""
        return {name: tensor for name, tensor in self._recovered().items() if "/" not in name}
