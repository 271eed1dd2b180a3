"""A folder's tensors under the names that a model gives them, read a few at a time."""

import copy
import itertools
import re
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

from .experts import is_experts, stack_names
from .tensor_files import LazyTensors

_BATCH_BYTES = 128 << 20
_OF_AN_EXPERT = re.compile(r"(.+)\.\d+\.down_proj\.weight")
_OF_QUANTIZERS = re.compile(
    r"(^|\.)(weight_\w*scale\w*|\w+_scale_inv|qweight|qzeros|weight_packed|SCB|absmax|trellis|tlut)$"
)


def tied_names(model: nn.Module, ties: Mapping[str, str]) -> list[list[str]]:
    """The names in the state dict, grouped by the tensor that they share, or will share by `ties`."""
    groups: dict[int, list[str]] = {}
    for name in (state := model.state_dict(keep_vars=True)):
        groups.setdefault(id(state.get(ties.get(name, name), state[name])), []).append(name)
    return list(groups.values())


def check_not_quantized(shapes: Mapping[str, Tensor], known: Container[str] = ()) -> None:
    """For a model whose config says that it is dense. Loading would drop the scales, and take codes for weights."""
    coded = {
        name.rpartition(".")[0]
        for name, t in shapes.items()
        if t.itemsize == 1 and t.dim() > 1 and t.dtype != torch.bool
    }
    for name in shapes:
        owner, _, leaf = name.rpartition(".")
        if name not in known and (_OF_QUANTIZERS.search(name) or (owner in coded and "scale" in leaf)):
            raise ValueError(
                f"its tensors are quantized, as {name} shows, but its config has no quantization_config: restore that, "
                "or start from the dense original"
            )


class Stored(LazyTensors):
    """Applies transformers' renamings and conversions, such as the stacking of experts, without loading the model.

    Attributes:
        shapes: By the model's name for it, each tensor that is there, on the meta device.
        unused: The stored keys that the model has no use for.
    """

    def __init__(
        self, model: Any, tensors: Mapping[str, Tensor], converts: bool = True, rules: Sequence[Any] = ()
    ) -> None:
        """Unless it `converts`, only the given `rules` apply."""
        self.model, self.tensors, self.unused = model, tensors, list[str]()
        self.converts = converts
        self.rules = get_model_conversion_mapping(model) if converts else rules
        self.converters = {key: r for r in self.rules if isinstance(r, WeightConverter) for key in r.source_patterns}
        self._renamings = [rule for rule in self.rules if isinstance(rule, WeightRenaming)]
        self._conversions = [rule for rule in self.rules if isinstance(rule, WeightConverter)]
        self.sources: dict[str, list[tuple[str, str | None]]] = {}  # by the first name that they make
        self.state = model.state_dict()
        for key in sorted(tensors, key=dot_natural_key):
            name, pattern = self.renamed(key)
            if name in self.state:
                self.sources.setdefault(name, []).append((key, pattern))
            else:
                self.unused.append(key)
        empty = (
            tensors.shapes if isinstance(tensors, LazyTensors) else {key: t.to("meta") for key, t in tensors.items()}
        )
        made = {first: self._converted(first, empty) for first in self.sources}
        self.shapes = {name: tensor for each in made.values() for name, tensor in each.items()}
        self.firsts = {name: first for first, each in made.items() for name in each}

    def renamed(self, key: str) -> tuple[str, str | None]:
        """The model's name for a stored key, and the pattern of the conversion that it needs, if any."""
        prefix = self.model.base_model_prefix if self.rules or not self.model.can_generate() else None
        name, pattern = rename_source_key(key, self._renamings, self._conversions, prefix, self.state)
        return (key, None) if name not in self.state and key in self.state else (name, pattern)

    def unstacked(self) -> Iterator[tuple[str, str, list[str]]]:
        """Quantizers store experts one by one, also for models whose dense files never do, such as Llama 4.

        For each such stack: the key that it would have, the model's name for it, and its matrices' keys in order.
        """
        for owner in dict.fromkeys(found[1] for found in map(_OF_AN_EXPERT.fullmatch, self.unused) if found):
            name = self.renamed(f"{owner}.down_proj")[0].rpartition(".")[0]
            module = self.model.get_submodule(name) if f"{name}.down_proj" in self.state else None
            for part in stack_names(module) if is_experts(module) and getattr(module, "is_concatenated", True) else ():
                each = itertools.product(range(len(self.state[f"{name}.{part}"])), part.split("_")[:-1])
                yield f"{owner}.{part}", f"{name}.{part}", [f"{owner}.{i}.{kind}_proj.weight" for i, kind in each]

    def _converted(self, first: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        key, pattern = self.sources[first][0]
        if pattern is None:
            return {first: tensors[key]}
        converter: Any = copy.deepcopy(self.converters[pattern])
        for key, pattern in self.sources[first]:
            converter.add_tensor(first, key, pattern, tensors[key])
        try:
            made = converter.convert(first, model=self.model, config=self.model.config)
        except Exception as error:  # a conversion may raise anything about tensors that do not fit together
            raise ValueError(f"{first} cannot be made from its stored parts: {error}") from error
        return {name: value[0] if isinstance(value, list) else value for name, value in made.items()}

    def read(self, names: Iterable[str]) -> dict[str, Tensor]:
        """In their stored dtype. Unless `tensors` are `LazyTensors`, they may be mapped from the files."""
        names, made = list(names), dict[str, Tensor]()
        for first in dict.fromkeys(self.firsts[name] for name in names):
            made |= self._converted(first, self.tensors)
        return {name: made[name] for name in names}

    def __getitem__(self, name: str) -> Tensor:
        return self.read([name])[name]

    def batches(self, names: Iterable[str]) -> Iterator[dict[str, Tensor]]:
        batch, size = list[str](), 0
        for name in names:
            batch.append(name)
            if (size := size + self.shapes[name].nbytes) >= _BATCH_BYTES:
                yield self.read(batch)
                batch, size = [], 0
        yield self.read(batch)
