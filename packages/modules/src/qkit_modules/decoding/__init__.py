"""A decoder for inference alone: a static cache, few launches a block, and a CUDA graph a step."""

from .graph import Replayed
from .native import natively
from .parts import Attention
from .projection import Logits, Projection
from .transformer import Block, GatedMLP, RoutedMLP, Transformer, WithShared

__all__ = [
    "Attention",
    "Block",
    "GatedMLP",
    "Logits",
    "Projection",
    "Replayed",
    "RoutedMLP",
    "Transformer",
    "WithShared",
    "natively",
]
