"""A folder's tensors under the names that a model gives them, read a few at a time."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

_BATCH_BYTES = 128 << 20


def tied_names(model: nn.Module) -> list[list[str]]:
    """The names in the state dict, grouped by the tensor that they share."""
    groups: dict[int, list[str]] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        groups.setdefault(id(tensor), []).append(name)
    return list(groups.values())


class Stored:
    """Applies transformers' renamings and conversions, such as the stacking of experts, without loading the model.

    Attributes:
        shapes: By the model's name for it, each tensor that is there, on the meta device.
        unused: The stored keys that the model has no use for.
    """

    def __init__(self, model: Any, open_files: Callable[[], Mapping[str, Tensor]], converts: bool = True) -> None:
        """`open_files` maps the files afresh for each read, so that the pages of earlier reads are given back."""
        self.model, self.open_files, self.unused = model, open_files, list[str]()
        self.rules = get_model_conversion_mapping(model) if converts else []
        self.converters = {key: r for r in self.rules if isinstance(r, WeightConverter) for key in r.source_patterns}
        self.sources: dict[str, list[tuple[str, str | None]]] = {}  # by the first name that they make
        self.state, tensors = model.state_dict(), open_files()
        for key in sorted(tensors, key=dot_natural_key):
            name, pattern = self.renamed(key)
            if name in self.state:
                self.sources.setdefault(name, []).append((key, pattern))
            else:
                self.unused.append(key)
        empty = {key: tensor.to("meta") for key, tensor in tensors.items()}
        made = {first: self._converted(first, empty) for first in self.sources}
        self.shapes = {name: tensor for each in made.values() for name, tensor in each.items()}
        self.firsts = {name: first for first, each in made.items() for name in each}

    def renamed(self, key: str) -> tuple[str, str | None]:
        """The model's name for a stored key, and the pattern of the conversion that it needs, if any."""
        renamings = [rule for rule in self.rules if isinstance(rule, WeightRenaming)]
        converters = [rule for rule in self.rules if isinstance(rule, WeightConverter)]
        prefix = self.model.base_model_prefix if self.rules else None
        name, pattern = rename_source_key(key, renamings, converters, prefix, self.state)
        return (key, None) if name not in self.state and key in self.state else (name, pattern)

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
        """In their stored dtype. They may be mapped from the files."""
        names, tensors, made = list(names), self.open_files(), dict[str, Tensor]()
        for first in dict.fromkeys(self.firsts[name] for name in names):
            made |= self._converted(first, tensors)
        return {name: made[name] for name in names}

    def batches(self, names: Iterable[str]) -> Iterator[dict[str, Tensor]]:
        batch, size = list[str](), 0
        for name in names:
            batch.append(name)
            if (size := size + self.shapes[name].nbytes) >= _BATCH_BYTES:
                yield self.read(batch)
                batch, size = [], 0
        yield self.read(batch)
