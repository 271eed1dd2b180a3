"""A format may bring its own container, by defining `adopt`, `export_config` and `export`.

Those are a `Container`'s `read`, `config` and `write`. On any other format, they call the container that serves it.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from ...formats import FORMATS, QuantizedWeight, WeightFormat
from .base import CONTAINERS, container_for


def adopt(cls: type[WeightFormat], config: Mapping[str, Any], tensors: dict[str, Tensor]) -> dict[str, QuantizedWeight]:
    return container_for(cls).read(config, tensors)


def export_config(self: WeightFormat, model_type: str, dense_layers: Sequence[str]) -> dict[str, Any] | None:
    return container_for(type(self)).config(self, model_type, dense_layers)


def export(self: WeightFormat, name: str, tensors: Mapping[str, Tensor], stacked: bool) -> dict[str, Tensor] | None:
    return container_for(type(self)).write(self, name, tensors, stacked)


for _hook in classmethod(adopt), export_config, export:
    setattr(WeightFormat, _hook.__name__, _hook)


def read_layers(config: Mapping[str, Any], tensors: dict[str, Tensor]) -> dict[str, QuantizedWeight]:
    """Takes out of `tensors` the layers that any container knows, or any format that brings its own."""
    readers = [each.read for each in CONTAINERS] + [kind.adopt for kind in FORMATS.values()]  # type: ignore[attr-defined]
    return {name: weight for read in readers for name, weight in read(config, tensors).items()}
