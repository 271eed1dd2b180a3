"""Layers in a byte-sum code with block transforms: one launch for a few rows, and two or three for many."""

from .layers import Routing, covers, decode, run

__all__ = ["Routing", "covers", "decode", "run"]
