"""nn.Modules over packed weights."""

from .linear import QuantizedLinear, linear_for, mismatch
from .trellis import TrellisLinear

__all__ = ["QuantizedLinear", "TrellisLinear", "linear_for", "mismatch"]
