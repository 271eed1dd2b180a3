"""Blockwise 8-bit, NF4, FP4 and int8 operations and low-bit optimizers, under bitsandbytes' names."""

from . import functional, optim, reference
from ._ops import describe_kernels
from ._product import cpu_product
from ._runtime.warning import SlowPathWarning
from .functional import *  # noqa: F403

__all__ = ["SlowPathWarning", "cpu_product", "describe_kernels", "functional", "optim", "reference"]
__all__ += functional.__all__
