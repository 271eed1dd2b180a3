"""How to read a transformers model as the blocks of `decoding.Transformer`."""

import functools
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...decoding import Attention, Block, GatedMLP, Projection, RoutedMLP, Transformer
from ...layers import Experts, MoE
from ..static import FIXED_ROPES

# By the module of transformers that defines each architecture. A test holds each to its own forward pass.
FAMILIES: dict[str, type["Family"]] = {}
_WIDEST_HEAD = 256


class _Router(nn.Module):
    """The logits of transformers' router, without its choice."""

    def __init__(self, router: Any) -> None:
        super().__init__()
        self.operands = router.weight, getattr(router, "bias", None)

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, *self.operands)


def _angles(rotary: Any, like: Tensor, capacity: int) -> Tensor:
    cos, sin = rotary(like.new_empty(0, dtype=torch.float32), torch.arange(capacity, device=like.device)[None])
    return torch.cat([part[0, :, : len(rotary.inv_freq)] for part in (cos, sin)], 1)


class Family:
    """Reads a model that is built like Llama. A subclass names its architectures, and overrides what differs."""

    architectures: ClassVar[tuple[str, ...]]  # folders of `transformers.models`

    def __init_subclass__(cls) -> None:
        FAMILIES.update({f"transformers.models.{name}.modeling_{name}": cls for name in cls.architectures})

    def __init__(self, model: Any) -> None:
        self.model, self.core, self.config = model, model.model, model.config

    def is_covered(self) -> bool:
        """Whether the fused blocks compute this very model, whose settings or modules may be unusual."""
        core, parts = self.core, [part for block in self.core.layers for part in (block, *block.children())]
        return (
            all(type(part).__module__ == type(self.model).__module__ for part in (core, core.norm, *parts))
            and self.config.hidden_act in ("silu", "swish")
            and getattr(self.config, "is_causal", True)
            and core.rotary_emb.rope_type in FIXED_ROPES
            and 2 * len(core.rotary_emb.inv_freq) == core.layers[0].self_attn.head_dim <= _WIDEST_HEAD
        )

    def embed(self, tokens: Tensor) -> Tensor:
        return self.core.embed_tokens(tokens)

    def multipliers(self) -> tuple[float, float]:
        """`Transformer.alpha` and `Transformer.divisor`."""
        return 1.0, 1.0

    def window(self, layer: Any) -> int | None:
        return getattr(layer, "sliding_window", None)

    def attention(self, layer: Any) -> Attention:
        found = Attention(
            self.config.num_attention_heads, self.config.num_key_value_heads, layer.head_dim, layer.scaling
        )
        found = found._replace(window=self.window(layer) or found.window, sinks=getattr(layer, "sinks", None))
        if not hasattr(layer, "q_norm"):
            return found
        return found._replace(q_norm=layer.q_norm.weight, k_norm=layer.k_norm.weight, eps=layer.q_norm.variance_epsilon)

    def mlp(self, block: Any) -> GatedMLP | RoutedMLP:
        mlp = block.mlp if hasattr(block, "mlp") else block.block_sparse_moe
        if not hasattr(mlp, "experts"):
            return GatedMLP(Projection(mlp.gate_proj, mlp.up_proj), Projection(mlp.down_proj))
        router = mlp.router if hasattr(mlp, "router") else mlp.gate
        if type(mlp.experts) is Experts and type(router).__module__ in FAMILIES:
            renormalize = getattr(router, "norm_topk_prob", True)
            return RoutedMLP(MoE(_Router(router), mlp.experts, router.top_k, renormalize=renormalize))
        return RoutedMLP(lambda x: y[0] if isinstance(y := mlp(x), tuple) else y)

    def block(self, block: Any) -> Block:
        layer, norms = block.self_attn, (block.input_layernorm.weight, block.post_attention_layernorm.weight)
        qkv = Projection(layer.q_proj, layer.k_proj, layer.v_proj)
        return Block(norms[0], qkv, self.attention(layer), Projection(layer.o_proj), norms[1], self.mlp(block))

    def transformer(self) -> Transformer:
        """It shares the model's tensors."""
        core, norm = self.core, self.core.norm
        angles = functools.partial(_angles, core.rotary_emb, norm.weight)
        blocks = [self.block(block) for block in core.layers[: self.config.num_hidden_layers]]
        settings = self.model.dtype, float(norm.variance_epsilon), *self.multipliers()
        return Transformer(self.embed, angles, blocks, norm.weight, Projection(self.model.lm_head), *settings)


def family_of(model: Any) -> Family | None:
    """The model's entry in the table, if the fused blocks compute it."""
    kind = FAMILIES.get(type(model).__module__)
    return kind(model) if kind and kind(model).is_covered() else None
