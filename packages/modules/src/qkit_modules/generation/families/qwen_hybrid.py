"""Qwen3.5 and Qwen3-Next, in which most blocks have Gated DeltaNet, and the others attention with a gate."""

from typing import Any

import torch

from ...decoding import Attention, Projection, WithShared
from ...decoding.mixers import DeltaNet, Mixer
from ...decoding.parts import DeltaRule
from ...decoding.projection import dense_matrix
from .base import Family, eps_of


class QwenHybrid(Family):
    architectures, norm_offset = ("qwen3_5", "qwen3_5_moe", "qwen3_next"), 1

    def is_covered(self) -> bool:
        return super().is_covered() and self.activation in ("silu", "swish")

    def attention(self, layer: Any) -> Attention:
        return super().attention(layer)._replace(gated=True)

    def mixer(self, block: Any) -> tuple[Projection | None, Mixer, Projection]:
        if not hasattr(block, "linear_attn"):
            return super().mixer(block)
        layer, like = block.linear_attn, block.input_layernorm.weight
        columns = [torch.arange(size) for size in (layer.conv_dim + layer.value_dim, 2 * layer.num_v_heads)]
        if hasattr(layer, "in_proj_qkvz"):  # its features are grouped by their key head
            wide, narrow = [layer.in_proj_qkvz], [layer.in_proj_ba]
            columns = layer.fix_query_key_value_ordering(*(each[None, None] for each in columns))
        else:
            wide, narrow = [layer.in_proj_qkv, layer.in_proj_z], [layer.in_proj_b, layer.in_proj_a]
        order = torch.cat([each.flatten() for each in columns]).to(like.device, torch.int32)
        tensors = order, layer.conv1d.weight[:, 0], layer.A_log.float().exp(), layer.dt_bias.float(), layer.norm.weight
        rule = DeltaRule(*tensors, eps_of(layer.norm), layer.num_k_heads, layer.head_k_dim)
        weight = torch.cat([dense_matrix(each, like).T for each in narrow]).contiguous()
        return None, DeltaNet(rule, Projection(*wide), weight), Projection(layer.out_proj)

    def routed(self, mlp: Any, router: Any) -> Any:
        return WithShared(super().routed(mlp, router), self.gated(mlp.shared_expert), mlp.shared_expert_gate)
