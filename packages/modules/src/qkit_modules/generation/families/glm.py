"""The dense GLM-4 models, which rotate neighbouring features. The later ones also norm each branch's output."""

from typing import Any

from ...decoding import Block
from .base import Family


class Glm(Family):
    architectures, paired = ("glm", "glm4"), True

    def block(self, block: Any) -> Block:
        if not hasattr(block, "post_mlp_layernorm"):
            return super().block(block)
        after = {"after_attention": block.post_self_attn_layernorm.weight, "after_mlp": block.post_mlp_layernorm.weight}
        return super().block(block)._replace(**after)
