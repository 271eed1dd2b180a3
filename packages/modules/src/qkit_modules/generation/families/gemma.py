"""Gemma 3 and 4, which norm both what attention and the MLP read and what they give."""

import dataclasses
import functools
from typing import Any

import torch
from qkit_routing import select_experts
from torch import Tensor

from ...decoding import Attention, Block, GatedMLP, Projection, RoutedMLP, Transformer, ops
from .base import Family, eps_of


class Gemma3(Family):
    architectures, norm_offset = ("gemma3",), 1

    def cap(self) -> float | None:
        return self.config.final_logit_softcapping

    def block(self, block: Any) -> Block:
        before = self.norm(block.input_layernorm), self.norm(block.pre_feedforward_layernorm)
        after = self.norm(block.post_attention_layernorm), self.norm(block.post_feedforward_layernorm)
        return Block(before[0], *self.mixer(block), before[1], self.mlp(block), *after)


class Gemma4(Gemma3):
    """Blocks may share keys and values, take an input of their own for each token, and have experts beside the MLP."""

    architectures, norm_offset = ("gemma4",), 0

    @functools.cached_property
    def _read_as(self) -> Tensor:
        """Each token's number. The whole model reads a place for a picture or a sound, if it has none, as padding."""
        ids = torch.arange(len(self.core.embed_tokens.weight))
        places = [getattr(self.model.config, f"{kind}_token_id", None) for kind in ("image", "video", "audio")]
        ids[[place for place in places if place is not None and place < len(ids)]] = self.config.pad_token_id or 0
        return ids.to(self.model.device)

    def embed(self, tokens: Tensor) -> Tensor:
        return self.core.embed_tokens(self._read_as[tokens])

    def _extras(self, tokens: Tensor, x: Tensor) -> Tensor:
        return self.core.project_per_layer_inputs(x, self.core.get_per_layer_inputs(self._read_as[tokens], x))

    def attention(self, layer: Any) -> Attention:
        found = super().attention(layer)
        if not layer.is_kv_shared_layer:
            return found._replace(norms_values=True, keys_as_values=layer.v_proj is None)
        layers = [block.self_attn for block in self.core.layers]
        alike = [each for each in layers if each.layer_type == layer.layer_type and not each.is_kv_shared_layer]
        return found._replace(shares=alike[-1].layer_idx)

    def _with_experts(self, block: Any) -> RoutedMLP:
        dense, router, eps = self.gated(block.mlp), block.router, eps_of(self.core.norm)
        scale = router.scale.float() * router.scalar_root_size

        def layer(x: Tensor) -> Tensor:
            rows = x.flatten(0, 1)
            weights, ids = select_experts(router.proj(ops.norm(rows, scale, eps)), self.config.top_k_experts)
            weights = weights * router.per_expert_scale[ids]
            routed = block.experts(ops.norm(rows, block.pre_feedforward_layernorm_2.weight, eps), ids.long(), weights)
            y = dense.finish(dense.gate_up.after_norm(x, None, 1.0, block.pre_feedforward_layernorm.weight, eps)[0])
            y = ops.norm(y, block.post_feedforward_layernorm_1.weight, eps)
            return y + ops.norm(routed.view_as(y), block.post_feedforward_layernorm_2.weight, eps)

        return RoutedMLP(layer)

    def mlp(self, block: Any) -> GatedMLP | RoutedMLP:
        return self._with_experts(block) if block.enable_moe_block else self.gated(block.mlp)

    def block(self, block: Any) -> Block:
        found, scalar, eps = super().block(block), float(block.layer_scalar), eps_of(self.core.norm)
        found = found._replace(mlp_norm=None) if block.enable_moe_block else found
        if not block.hidden_size_per_layer_input:
            after = scalar * block.post_feedforward_layernorm.weight.float()
            return found._replace(after_mlp=after, tail=lambda x, stream, _: (x, stream * scalar))
        gates, back = Projection(block.per_layer_input_gate), Projection(block.per_layer_projection)
        after = scalar * block.post_per_layer_input_norm.weight.float()

        def tail(x: Tensor, stream: Tensor, extra: Tensor | None) -> tuple[Tensor, Tensor]:
            x, stream = gates.after_norm(x, stream, 1.0, None, eps)
            return ops.norm(back(block.act_fn(x) * extra), after, eps), stream * scalar

        return found._replace(tail=tail)

    def transformer(self) -> Transformer:
        extras = self._extras if self.config.hidden_size_per_layer_input else None
        return dataclasses.replace(super().transformer(), extras=extras)
