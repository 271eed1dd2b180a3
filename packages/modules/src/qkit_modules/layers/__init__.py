"""nn.Modules over packed weights."""

from .embedding import QuantizedEmbedding, TiedHead, has_tied_head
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
    "QuantizedEmbedding",
    "QuantizedLinear",
    "TiedHead",
    "TrellisLinear",
    "attribute",
    "has_tied_head",
    "linear_for",
    "mismatch",
]
