"""The interface between another tool's checkpoints and our formats."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from ...formats import QuantizedWeight, WeightFormat

CONTAINERS: list["Container"] = []


class Container:
    """How another tool stores the layers of one of our formats. A subclass that names its `format` is registered."""

    format: type[WeightFormat]
    is_the_output = False  # whether `qkit quantize` writes that tool's folder for this format, and not one of ours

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

    def fitted(self, name: str, weight: QuantizedWeight, shape: tuple[int, int]) -> QuantizedWeight:
        """For a tool that stores a padded size: the layer at the shape that the model has."""
        return weight

    def stacked(self, name: str, matrices: Sequence[QuantizedWeight], experts: int) -> QuantizedWeight | None:
        """For experts that are stored one by one, if their stack is not their tensors one after another."""
        return None

    # If it `is_the_output`.

    def folder_config(self, layers: Sequence[Any], head: Any) -> dict[str, Any]:
        """The `quantization_config`, from each layer's format and number of weights, and the head's format or None."""
        raise NotImplementedError

    def folder_tensors(self, weight: QuantizedWeight, names: Sequence[Sequence[str]] | str) -> dict[str, Tensor]:
        """Those of a linear layer with this name, or of a stack whose experts' matrices have these."""
        raise NotImplementedError


def container_for(kind: type[WeightFormat]) -> Container:
    """That of the nearest class that has one."""
    return next((each for base in kind.__mro__ for each in CONTAINERS if each.format is base), Container())
