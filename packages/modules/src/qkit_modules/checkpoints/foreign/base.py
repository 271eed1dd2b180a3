"""The interface between another tool's checkpoints and our formats."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from ...formats import QuantizedWeight, WeightFormat

CONTAINERS: list["Container"] = []


class Container:
    """How another tool stores the layers of one of our formats. A subclass that names its `format` is registered."""

    format: type[WeightFormat]

    def __init_subclass__(cls) -> None:
        if "format" in vars(cls):
            CONTAINERS.append(cls())

    def read(self, config: Mapping[str, Any], tensors: dict[str, Tensor]) -> dict[str, QuantizedWeight]:
        """If this config.json is that tool's, takes each packed layer out of `tensors`, and returns them by name."""
        return {}

    def config(self, format: Any, model_type: str, dense_layers: Sequence[str]) -> dict[str, Any] | None:
        """The `quantization_config` under which plain transformers reads this format, if there is one."""
        return None

    def write(self, format: Any, name: str, tensors: Mapping[str, Tensor], stacked: bool) -> dict[str, Tensor] | None:
        """That checkpoint's tensors for the layer `name`, or None if it has no such layers."""
        return None


def container_for(kind: type[WeightFormat]) -> Container:
    return next((each for each in CONTAINERS if issubclass(kind, each.format)), Container())
