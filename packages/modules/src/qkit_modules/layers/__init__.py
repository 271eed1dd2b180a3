"""nn.Modules over packed weights."""

from .embedding import QuantizedEmbedding, TiedHead, has_tied_head
from .linear import QuantizedLinear, linear_for
from .moe import Experts, MoE
from .packed import PackedModule, attribute, mismatch
from .rounded import Linear4bit, Linear8bitLt, LinearFP4, LinearNF4, MXFP4Linear
from .rounded_embeddings import Embedding4bit, Embedding8bit, EmbeddingFP4, EmbeddingNF4, StableEmbedding
from .trellis import TrellisLinear

__all__ = [
    "Embedding4bit",
    "Embedding8bit",
    "EmbeddingFP4",
    "EmbeddingNF4",
    "Experts",
    "Linear4bit",
    "Linear8bitLt",
    "LinearFP4",
    "LinearNF4",
    "MXFP4Linear",
    "MoE",
    "PackedModule",
    "QuantizedEmbedding",
    "QuantizedLinear",
    "StableEmbedding",
    "TiedHead",
    "TrellisLinear",
    "attribute",
    "has_tied_head",
    "linear_for",
    "mismatch",
]
