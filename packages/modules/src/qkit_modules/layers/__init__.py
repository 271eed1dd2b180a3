"""nn.Modules over packed weights."""

from .linear import QuantizedLinear, linear_for
from .moe import Experts, MoE
from .packed import PackedModule, attribute, mismatch
from .rounded import Linear4bit, Linear8bitLt, MXFP4Linear
from .trellis import TrellisLinear

__all__ = [
    "Experts",
    "Linear4bit",
    "Linear8bitLt",
    "MXFP4Linear",
    "MoE",
    "PackedModule",
    "QuantizedLinear",
    "TrellisLinear",
    "attribute",
    "linear_for",
    "mismatch",
]
