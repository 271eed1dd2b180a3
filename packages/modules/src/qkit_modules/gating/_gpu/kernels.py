"""The function of `reference`, on a GPU."""

from .triton.gate import gate
