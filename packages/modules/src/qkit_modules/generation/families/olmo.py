"""OLMo 2 and 3, which norm what attention and the MLP give, and not what they read."""

from typing import Any

from ...decoding import Block
from ...decoding.mixers import NormedAcross
from .base import Family, eps_of


class Olmo(Family):
    architectures = "olmo2", "olmo3"

    def block(self, block: Any) -> Block:
        (qkv, _, out), layer = self.mixer(block), block.self_attn
        plain = self.attention(layer)._replace(q_norm=None, k_norm=None)
        attention = NormedAcross(plain, layer.q_norm.weight, layer.k_norm.weight, eps_of(layer.q_norm))
        after = block.post_attention_layernorm.weight, block.post_feedforward_layernorm.weight
        return Block(None, qkv, attention, out, None, self.mlp(block), *after)
