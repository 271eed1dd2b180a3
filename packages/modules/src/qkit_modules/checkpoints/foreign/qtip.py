"""QTIP's checkpoints."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ...formats import QuantizedWeight
from ...formats.trellis import TrellisFormat
from ...layers.bitsandbytes_keys import take
from ...layers.trellis import packed_from_qtip
from .base import Container


class Qtip(Container):
    format = TrellisFormat

    def read(self, config: Mapping[str, Any], tensors: dict[str, Tensor]) -> dict[str, QuantizedWeight]:
        if (params := config.get("quip_params")) is None:
            return {}
        names = [key.removesuffix(".trellis") for key in tensors if key.endswith(".trellis")]
        keys = "trellis", "tlut", "SU", "SV", "rcp", "tp_rank"
        return {name: packed_from_qtip(take(tensors, f"{name}.", keys), params, name) for name in names}
