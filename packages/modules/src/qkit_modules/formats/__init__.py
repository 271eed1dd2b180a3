"""Weight formats. Each is one module of this package, and is found by being there."""

import importlib
import pkgutil

from .base import EFFORTS, FORMATS, Axis, Operands, QuantizedWeight, WeightFormat
from .dense import unpacked
from .grouped import Gate, Rows

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f".{_module.name}", __name__)


def format_named(name: object) -> type[WeightFormat]:
    if not isinstance(name, str) or name not in FORMATS:
        raise ValueError(f"format must be one of {', '.join(sorted(FORMATS))}, got {name!r}")
    return FORMATS[name]


__all__ = [
    "EFFORTS",
    "FORMATS",
    "Axis",
    "Gate",
    "Operands",
    "QuantizedWeight",
    "Rows",
    "WeightFormat",
    "format_named",
    "unpacked",
]
