"""How to read a transformers model as the blocks of `decoding.Transformer`."""

import functools
from typing import Any, ClassVar

import torch
from torch import Tensor

from ...decoding import Attention, Block, GatedMLP, Logits, Projection, RoutedMLP, Transformer
from ...decoding.mixers import Mixer
from ...decoding.parts import WIDEST_HEAD
from ...layers import Experts, MoE
from ..static import FIXED_ROPES, steady_length

# By the module of transformers that defines each architecture. A test holds each to its own forward pass.
FAMILIES: dict[str, type["Family"]] = {}
_IS_GELU = {"silu": False, "swish": False, "gelu_pytorch_tanh": True, "gelu_new": True}


def eps_of(norm: Any) -> float:
    return float(norm.variance_epsilon if hasattr(norm, "variance_epsilon") else norm.eps)


class Family:
    """Reads a model that is built like Llama. A subclass names its architectures, and overrides what differs.

    Attributes:
        core: The stack of blocks, with its embeddings and its last norm. In a vision model that is the text part.
    """

    architectures: ClassVar[tuple[str, ...]]  # folders of `transformers.models`
    norm_offset: ClassVar[float] = 0  # what its norms add to their weights
    paired: ClassVar[bool] = False  # as in `Attention`

    def __init_subclass__(cls) -> None:
        names = vars(cls).get("architectures", ())
        FAMILIES.update({f"transformers.models.{name}.modeling_{name}": cls for name in names})

    def __init__(self, model: Any) -> None:
        self.model, self.core = model, model.get_decoder()
        self.config = self.core.config

    @property
    def activation(self) -> str:
        return str(getattr(self.config, "hidden_activation", None) or self.config.hidden_act)

    def is_covered(self) -> bool:
        """Whether the fused blocks compute this very model, whose settings or modules may be unusual."""
        core, parts = self.core, [part for block in self.core.layers for part in (block, *block.children())]
        parts = [
            part for part in parts if next(part.parameters(), None) is not None and not hasattr(part, "in_features")
        ]
        layers = [block.self_attn for block in core.layers if hasattr(block, "self_attn")]
        kinds = core.rotary_emb.rope_type
        return (
            all(type(part).__module__ == type(core).__module__ or type(part) is Experts for part in (core.norm, *parts))
            and self.activation in _IS_GELU
            and getattr(self.config, "is_causal", True)
            and all(getattr(layer, "is_causal", True) for layer in layers)
            and all(getattr(layer, "head_dim", 0) <= WIDEST_HEAD for layer in layers)
            and {*(kinds.values() if isinstance(kinds, dict) else [kinds])} <= {*FIXED_ROPES, "longrope"}
        )

    def embed(self, tokens: Tensor) -> Tensor:
        return self.core.embed_tokens(tokens)

    def multipliers(self) -> tuple[float, float]:
        """`Transformer.alpha` and `Transformer.divisor`."""
        return 1.0, 1.0

    def norm(self, module: Any) -> Tensor:
        return module.weight.float() + self.norm_offset if self.norm_offset else module.weight

    @functools.cached_property
    def _tables(self) -> dict[str | None, int]:
        """How many features each rotary table turns, by the kind of block that it is for, or None for all."""
        rotary = self.core.rotary_emb
        if isinstance(rotary.rope_type, dict):
            return {kind: 2 * len(getattr(rotary, f"{kind}_inv_freq")) for kind in rotary.rope_type}
        return {None: 2 * len(rotary.inv_freq)}

    def angles(self, capacity: int) -> Tensor:
        like = self.core.norm.weight.new_empty(0, dtype=torch.float32)
        # A later position would change LongRoPE's whole table. `Decoder` never goes that far.
        positions = torch.arange(capacity, device=like.device).clamp(max=min(steady_length(self.config), capacity) - 1)
        positions = positions.expand(3, 1, -1) if hasattr(self.core.rotary_emb, "mrope_section") else positions[None]
        tables = [
            part[0, :, : rotated // 2]
            for kind, rotated in self._tables.items()
            for part in self.core.rotary_emb(like, positions, *filter(None, [kind]))
        ]
        return torch.cat(tables, 1)

    def window(self, layer: Any) -> int | None:
        return getattr(layer, "sliding_window", None)

    def attention(self, layer: Any) -> Attention:
        heads, kinds = self.config.num_attention_heads, list(self._tables)
        place = 0 if kinds == [None] else kinds.index(self.config.layer_types[layer.layer_idx])
        *earlier, rotated = list(self._tables.values())[: place + 1]
        found = Attention(heads, heads // layer.num_key_value_groups, layer.head_dim, float(layer.scaling))
        found = found._replace(window=self.window(layer) or found.window, sinks=getattr(layer, "sinks", None))
        found = found._replace(rotated=rotated if getattr(layer, "use_rope", True) else 0, table=sum(earlier))
        if hasattr(layer, "q_norm"):
            k_norm = self.norm(layer.k_norm) if hasattr(layer, "k_norm") else None
            found = found._replace(q_norm=self.norm(layer.q_norm), k_norm=k_norm, eps=eps_of(layer.q_norm))
        return found._replace(paired=self.paired)

    def mixer(self, block: Any) -> tuple[Projection | None, Mixer, Projection]:
        """`Block.qkv`, `Block.attention` and `Block.out`."""
        layer = block.self_attn
        parts = (getattr(layer, f"{name}_proj", None) for name in ("qkv", "q", "k", "v"))
        qkv = Projection(*(part for part in parts if part is not None))
        return qkv, self.attention(layer), Projection(layer.o_proj)

    def gated(self, mlp: Any) -> GatedMLP:
        first = [mlp.gate_up_proj] if hasattr(mlp, "gate_up_proj") else [mlp.gate_proj, mlp.up_proj]
        return GatedMLP(Projection(*first), Projection(mlp.down_proj), _IS_GELU[self.activation])

    def routed(self, mlp: Any, router: Any) -> Any:
        """A function of the normed input, for packed experts and transformers' own router."""
        logits, renormalize = (
            Logits(router.weight, getattr(router, "bias", None)),
            getattr(router, "norm_topk_prob", True),
        )
        return MoE(logits, mlp.experts, router.top_k, renormalize=renormalize)

    def mlp(self, block: Any) -> GatedMLP | RoutedMLP:
        mlp = block.mlp if hasattr(block, "mlp") else block.block_sparse_moe
        if not hasattr(mlp, "experts"):
            return self.gated(mlp)
        router = mlp.router if hasattr(mlp, "router") else mlp.gate
        if type(mlp.experts) is Experts and type(router).__module__ in FAMILIES:
            return RoutedMLP(self.routed(mlp, router))
        return RoutedMLP(lambda x: y[0] if isinstance(y := mlp(x), tuple) else y)

    def block(self, block: Any) -> Block:
        first, second = self.norm(block.input_layernorm), self.norm(block.post_attention_layernorm)
        return Block(first, *self.mixer(block), second, self.mlp(block))

    def transformer(self) -> Transformer:
        """It shares the model's tensors."""
        blocks = [self.block(block) for block in self.core.layers[: self.config.num_hidden_layers]]
        ends = self.norm(self.core.norm), Projection(self.model.get_output_embeddings())
        settings: Any = self.model.dtype, eps_of(self.core.norm), *self.multipliers(), self.cap()
        return Transformer(self.embed, self.angles, blocks, *ends, *settings)

    def cap(self) -> float | None:
        """`Transformer.cap`."""
        return None

    def wraps_plainly(self) -> bool:
        """Whether a vision model, given text alone, adds nothing to its text part. Some scale the logits, say."""
        tokens, (_, divisor), cap = torch.arange(8, 16, device=self.model.device)[None], self.multipliers(), self.cap()
        own = self.model.get_output_embeddings()(self.core(input_ids=tokens, use_cache=False)[0]).float() / divisor
        own = own if cap is None else cap * torch.tanh(own / cap)
        whole = self.model(input_ids=tokens, use_cache=False).logits
        return own.shape == whole.shape and bool((own - whole).norm() <= 0.02 * own.norm())


def is_composite(model: Any) -> bool:
    return model.config.get_text_config(decoder=True) is not model.config


@torch.no_grad()
def family_of(model: Any) -> Family | None:
    """The model's entry in the table, if the fused blocks compute it."""
    core, composite = model.get_decoder(), is_composite(model)
    if not (kind := FAMILIES.get(type(core).__module__)) or model.config.is_encoder_decoder:
        return None
    if not hasattr(core, "layers") or not (composite or type(model).__module__ == type(core).__module__):
        return None
    family = kind(model)
    return family if family.is_covered() and (not composite or family.wraps_plainly()) else None
