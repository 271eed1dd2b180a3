"""The models whose blocks `decoding.Transformer` computes, and how to read one."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...decoding import Attention, Block, GatedMLP, Projection, RoutedMLP, Transformer
from ...layers import Experts, MoE

# Each is held to transformers' own forward pass by a test.
FAMILIES = {
    f"transformers.models.{name}.modeling_{name}"
    for name in ("llama", "mistral", "qwen2", "qwen3", "granite", "mixtral", "qwen3_moe", "granitemoe", "gpt_oss")
}
_FIXED_ROPES = "default", "linear", "llama3", "yarn"  # the others change with the length of the sequence
_WIDEST_HEAD = 256


def is_covered(model: Any) -> bool:
    if (family := type(model).__module__) not in FAMILIES:
        return False
    core, config = model.model, model.config
    parts = [part for block in core.layers for part in (block, *block.children())]
    return (
        all(type(part).__module__ == family for part in (core, core.norm, *parts))
        and config.hidden_act in ("silu", "swish")
        and getattr(config, "is_causal", True)
        and core.rotary_emb.rope_type in _FIXED_ROPES
        and 2 * len(core.rotary_emb.inv_freq) == core.layers[0].self_attn.head_dim <= _WIDEST_HEAD
    )


class _Router(nn.Module):
    """The logits of transformers' router, without its choice."""

    def __init__(self, router: Any) -> None:
        super().__init__()
        self.operands = router.weight, getattr(router, "bias", None)

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, *self.operands)


def _mlp(mlp: Any) -> GatedMLP | RoutedMLP:
    if not hasattr(mlp, "experts"):
        return GatedMLP(Projection(mlp.gate_proj, mlp.up_proj), Projection(mlp.down_proj))
    router = mlp.router if hasattr(mlp, "router") else mlp.gate
    if type(mlp.experts) is Experts and type(router).__module__ in FAMILIES:
        renormalize = getattr(router, "norm_topk_prob", True)
        return RoutedMLP(MoE(_Router(router), mlp.experts, router.top_k, renormalize=renormalize))
    return RoutedMLP(lambda x: y[0] if isinstance(y := mlp(x), tuple) else y)


def _block(block: Any, config: Any) -> Block:
    own, mlp = block.self_attn, block.mlp if hasattr(block, "mlp") else block.block_sparse_moe
    attention = Attention(config.num_attention_heads, config.num_key_value_heads, own.head_dim, own.scaling)
    # Mistral and Mixtral read their window from the config. The others ignore one there, or have it on the layer.
    shared = config.sliding_window if config.model_type in ("mistral", "mixtral") else None
    attention = attention._replace(
        window=getattr(own, "sliding_window", shared) or attention.window, sinks=getattr(own, "sinks", None)
    )
    if hasattr(own, "q_norm"):
        attention = attention._replace(
            q_norm=own.q_norm.weight, k_norm=own.k_norm.weight, eps=own.q_norm.variance_epsilon
        )
    qkv, out = Projection(own.q_proj, own.k_proj, own.v_proj), Projection(own.o_proj)
    return Block(block.input_layernorm.weight, qkv, attention, out, block.post_attention_layernorm.weight, _mlp(mlp))


def _angles(rotary: Any, like: Tensor, capacity: int) -> Tensor:
    cos, sin = rotary(like.new_empty(0, dtype=torch.float32), torch.arange(capacity, device=like.device)[None])
    return torch.cat([part[0, :, : len(rotary.inv_freq)] for part in (cos, sin)], 1)


def transformer_of(model: Any) -> Transformer:
    """For a model that `is_covered`. It shares the model's tensors."""
    core, config = model.model, model.config
    granite, norm = config.model_type in ("granite", "granitemoe"), core.norm.weight
    return Transformer(
        (lambda tokens: core.embed_tokens(tokens) * core.embedding_multiplier) if granite else core.embed_tokens,
        functools.partial(_angles, core.rotary_emb, norm),
        [_block(block, config) for block in core.layers[: config.num_hidden_layers]],
        norm,
        Projection(model.lm_head),
        core.embed_tokens.weight.dtype,
        float(core.norm.variance_epsilon),
        *((float(core.layers[0].residual_multiplier), config.logits_scaling) if granite else ()),
    )
