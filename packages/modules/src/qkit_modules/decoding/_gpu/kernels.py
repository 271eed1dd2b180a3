"""The functions of `reference`, on a GPU."""

from .triton.attention import attend
from .triton.steps import add_norm, gate
