"""Gives a model's tensors the names, and the layout, that its source's files had."""

import copy
from collections.abc import Container, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor
from transformers.core_model_loading import dot_natural_key

from .. import _compat
from ..hf.folder import quant_method
from ..hf.opened import Opened
from ..hf.stored import Stored
from .description import METHOD
from .report import read_report

KEYS = "source_keys"  # in the report


def source_keys(folder: Path, config: Any, opened: Opened) -> list[str] | None:
    """Those of the folder's dense form that the model has a use for. Our own checkpoints may remember them."""
    if quant_method(config) != METHOD and opened.stored.converts:
        return [key for keys in opened.stored.sources.values() for key, _ in keys]
    found = read_report(folder).get(KEYS)
    return found if isinstance(found, list) and all(isinstance(key, str) for key in found) else None


class _Group(NamedTuple):
    names: list[str]  # the model's
    keys: list[str]  # the files'
    converter: Any  # from those to these


class SourceNames:
    """
    Args:
        keys: The source's. If they are unknown, they are those that `save_pretrained` would write.
        skipped: The model's names for tensors that are not wanted. `left_out` then has the keys that each had.
    """

    def __init__(self, opened: Opened, keys: Sequence[str] | None, skipped: Container[str] = ()) -> None:
        self.opened, model, shapes = opened, opened.model, opened.stored.shapes
        wanted = dict.fromkeys(opened.sources.values())
        keys = keys or list(_compat.reverted(model, None, {name: shapes[name] for name in wanted}))
        rules, groups = Stored(model, {}), dict[object, _Group]()
        for key in sorted(keys, key=dot_natural_key):
            name, pattern = rules.renamed(key)
            if name in opened.sources:
                converter = rules.converters[pattern] if pattern else None
                first, *others = converter.target_patterns if converter else [name]
                group = _Group([name, *(name.replace(first, other) for other in others)], [], converter)
                groups.setdefault(name if pattern else (key,), group).keys.append(key)
        self.groups = [group for group in groups.values() if not any(name in skipped for name in group.names)]
        self.left_out = {group.names[0]: group.keys for group in groups.values() if len(group.names) == 1}
        covered = {opened.sources[name] for group in self.groups for name in group.names}
        self.groups += [_Group([name], [name], None) for name in wanted if name not in covered and name not in skipped]
        self.shapes = {key: t for group in self.groups for key, t in self._converted(group, shapes).items()}

    def _converted(self, group: _Group, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        own = {name: tensors[self.opened.sources[name]] for name in group.names}
        made = _compat.reverted(self.opened.model, [copy.deepcopy(group.converter)], own) if group.converter else own
        # The two lists of names differ only by what was renamed in all of them, so they sort alike.
        return dict(zip(group.keys, (made[key] for key in sorted(made, key=dot_natural_key)), strict=True))

    def read(self, group: _Group, changed: Mapping[str, Tensor] | None = None) -> dict[str, Tensor]:
        tensors = self.opened.stored.read(self.opened.sources[name] for name in group.names)
        for name, tensor in tensors.items():
            self.opened.check(name, tensor)
            tensors[name] = (changed or {}).get(name, tensor).to(tensor)
        return self._converted(group, tensors)

    def batches(self, changed: Mapping[str, Tensor] | None = None) -> Iterator[dict[str, Tensor]]:
        return (self.read(group, changed) for group in self.groups)
