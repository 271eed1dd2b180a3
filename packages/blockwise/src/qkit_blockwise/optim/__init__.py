"""Optimizers with 32-bit or 8-bit state, under the names of `bitsandbytes.optim`."""

from ._families import LAMB, LARS, SGD, Adagrad, Adam, AdamW, AdEMAMix, Lion, RMSprop
from ._overrides import GlobalOptimManager
from ._variants import *  # noqa: F403
from ._variants import __all__ as _variants

__all__ = ["LAMB", "LARS", "SGD", "AdEMAMix", "Adagrad", "Adam", "AdamW", "GlobalOptimManager", "Lion", "RMSprop"]
__all__ += _variants
