"""Granite, which scales its embeddings, its residual branches and its logits."""

from torch import Tensor

from .base import Family


class Granite(Family):
    architectures = "granite", "granitemoe"

    def embed(self, tokens: Tensor) -> Tensor:
        return self.core.embed_tokens(tokens) * self.core.embedding_multiplier

    def multipliers(self) -> tuple[float, float]:
        return float(self.core.layers[0].residual_multiplier), self.config.logits_scaling
