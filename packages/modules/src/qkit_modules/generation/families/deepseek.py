"""DeepSeek-V3, and the GLM models that have its experts, with or without its latent attention."""

from typing import Any

from ...decoding import Logits, Projection, WithShared
from ...decoding.mixers import LatentAttention, Mixer
from ...decoding.parts import Latent
from ...decoding.projection import dense_matrix
from ...layers import MoE
from .base import Family, eps_of

_HIGHEST_RANK = 512


class DeepSeek(Family):
    architectures = "deepseek_v3", "glm4_moe", "glm4_moe_lite"

    def is_covered(self) -> bool:
        return super().is_covered() and getattr(self.config, "kv_lora_rank", 0) <= _HIGHEST_RANK

    def mixer(self, block: Any) -> tuple[Projection | None, Mixer, Projection]:
        if not hasattr(layer := block.self_attn, "kv_b_proj"):
            return super().mixer(block)
        norm, config = layer.kv_a_layernorm, self.config
        latent = Latent(
            norm.weight, eps_of(norm), float(layer.scaling), config.qk_rope_head_dim, config.rope_interleave
        )
        both = dense_matrix(layer.kv_b_proj, norm.weight).unflatten(1, (config.num_attention_heads, -1))
        keys, values = both.permute(1, 2, 0).tensor_split([config.qk_nope_head_dim], 1)
        matrices = keys.contiguous(), values.contiguous().mT
        if config.q_lora_rank is None:
            first, mixer = layer.q_proj, LatentAttention(latent, None, None, *matrices)
        else:
            first = layer.q_a_proj
            mixer = LatentAttention(latent, layer.q_a_layernorm.weight, Projection(layer.q_b_proj), *matrices)
        return Projection(first, layer.kv_a_proj_with_mqa), mixer, Projection(layer.o_proj)

    def routed(self, mlp: Any, router: Any) -> Any:
        config, shared = self.config, self.gated(mlp.shared_experts)
        experts = MoE(
            Logits(router.weight.float()),
            mlp.experts,
            config.num_experts_per_tok,
            scoring="sigmoid",
            correction=router.e_score_correction_bias,
            n_group=config.n_group,
            topk_group=config.topk_group,
            renormalize=config.norm_topk_prob,
            scale=config.routed_scaling_factor,
        )
        return WithShared(experts, shared)
