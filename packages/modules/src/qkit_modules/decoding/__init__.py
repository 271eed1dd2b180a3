"""A decoder for inference alone: a static cache, few launches a block, and a CUDA graph a step."""

from .graph import Replayed
from .parts import Attention
from .projection import Projection
from .transformer import Block, GatedMLP, RoutedMLP, Transformer

__all__ = ["Attention", "Block", "GatedMLP", "Projection", "Replayed", "RoutedMLP", "Transformer"]
