"""Models of real shapes with random weights, which run as fast as trained ones."""

import torch
from qkit_modules import (
    Exl3Format,
    Experts,
    QkitConfig,
    QuantizedEmbedding,
    QuantizedWeight,
    TrellisFormat,
    TrellisLinear,
    quantize_model,
)
from qkit_modules.layers import TiedHead
from transformers import AutoConfig, AutoModelForCausalLM

LLAMA, GPT_OSS = "Llama-2-7B", "gpt-oss-20b"
LLAMA_3, LLAMA_3_LARGE, QWEN_MOE = "Llama-3-8B", "Llama-3-70B", "Qwen3-30B-A3B"
LLAMA_SMALL, GRANITE = "Llama-3.2-1B", "Granite-1B-A400M"
_GRANITE = {"vocab_size": 49155, "hidden_size": 1024, "intermediate_size": 512, "num_hidden_layers": 24}
_GRANITE |= {"num_attention_heads": 16, "num_key_value_heads": 8, "num_local_experts": 32, "num_experts_per_tok": 8}
_LLAMA_3 = {"vocab_size": 128256, "num_key_value_heads": 8, "intermediate_size": 14336}
_LARGE = {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64, "num_hidden_layers": 80}
# Each model's type, and how it differs from that type's defaults.
CONFIGS = {
    LLAMA: ("llama", {}),
    GPT_OSS: ("gpt_oss", {"num_hidden_layers": 24, "num_local_experts": 32}),
    LLAMA_3: ("llama", _LLAMA_3),
    LLAMA_3_LARGE: ("llama", _LLAMA_3 | _LARGE),
    LLAMA_SMALL: ("llama", _LLAMA_3 | {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}),
    GRANITE: ("granitemoe", _GRANITE | {"tie_word_embeddings": True, "attention_multiplier": 1 / 64}),
    QWEN_MOE: ("qwen3_moe", {"num_hidden_layers": 48, "head_dim": 128, "norm_topk_prob": True}),
}
_GEMMA = {"vocab_size": 262144, "hidden_size": 2560, "intermediate_size": 10240, "num_attention_heads": 8}
_32_HEADS = {"hidden_size": 4096, "num_attention_heads": 32, "num_key_value_heads": 32, "intermediate_size": 11008}
# More of the architectures that have fused blocks. The largest keep as many blocks as fit 80 GB in bfloat16.
FAMILIES = {
    "Gemma-3-4B": ("gemma3_text", _GEMMA | {"num_hidden_layers": 34, "sliding_window": 1024}),
    "Gemma-4-E4B": (
        "gemma4_text",
        _GEMMA | {"num_hidden_layers": 42, "num_key_value_heads": 2, "num_kv_shared_layers": 18},
    ),
    "Phi-4-mini": (
        "phi3",
        {"vocab_size": 200064, "num_attention_heads": 24, "num_key_value_heads": 8, "partial_rotary_factor": 0.75},
    ),
    "GLM-4-9B": ("glm4", {}),
    "GLM-4.5-Air, 15 blocks": ("glm4_moe", {"num_hidden_layers": 15, "head_dim": 128}),
    "GLM-4.7-Flash": ("glm4_moe_lite", {}),
    "DeepSeek-V3, 5 blocks": ("deepseek_v3", {"num_hidden_layers": 5}),
    "OLMo-3-7B": ("olmo3", _32_HEADS | {"vocab_size": 100278}),
    "SmolLM3-3B": ("smollm3", {}),
    "Qwen3.5-9B": ("qwen3_5_text", {}),
    "Qwen3-Next, 20 blocks": ("qwen3_next", {"num_hidden_layers": 20}),
}
CONFIGS |= FAMILIES
TINY = {"hidden_size": 128, "intermediate_size": 192, "num_attention_heads": 2, "vocab_size": 512}
_TINY_EXPERTS = {"num_local_experts": 8, "num_experts": 8, "moe_intermediate_size": 64}


def _dtype(device):
    return torch.float32 if str(device) == "cpu" else torch.bfloat16


def dense(name, device, tiny=False, blocks=None, dtype=None, **changes):
    """By default in bfloat16, or on a CPU in float32."""
    kind, sizes = CONFIGS[name]
    if tiny:
        sizes = sizes | TINY | {"num_key_value_heads": 1} | ({} if kind == "llama" else _TINY_EXPERTS)
    sizes = sizes | ({"num_hidden_layers": blocks} if blocks else {}) | changes
    config = AutoConfig.for_model(kind, **sizes, **{"max_position_embeddings": 4096} if kind == "llama" else {})
    torch.manual_seed(0)
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config, dtype=dtype or _dtype(device))
    model.generation_config.eos_token_id = None
    return model.eval()


def random_trellis(shape, bits, device, experts=None, code="bytesum", effort="best", table=False):
    """Any bits are a valid matrix, which saves the search. Its weights have the spread of a dense model's."""
    form = (TrellisFormat if code == "bytesum" else Exl3Format).plan(shape, bits, effort, code)
    form = TrellisFormat.plan_table(shape, bits, effort) if table else form
    shapes = {key: t.shape for key, t in (form.stored_stack(experts) if experts else form.stored()).items()}
    tensors = {
        "weight": torch.randint(-(2**15), 2**15, shapes["weight"], dtype=torch.int16, device=device),
        "SU": torch.randn(shapes["SU"], device=device).sign(),
        "SV": torch.randn(shapes["SV"], device=device).sign() / 50,
    }
    return QuantizedWeight(form, tensors, 0.0)


def _pack_linears(module, bits, device, code="bytesum", effort="best"):
    for name, layer in list(module.named_modules()):
        if isinstance(layer, torch.nn.Linear) and layer.out_features > 1 and "per_layer_model" not in name:
            weight = random_trellis(tuple(layer.weight.shape), bits, device, code=code, effort=effort)
            module.set_submodule(name, TrellisLinear(weight.format, weight.tensors))


def packed(name, bits, device, tiny=False, blocks=None, code="bytesum", effort="best", **changes):
    """In trellis codes, with the head at 6 bits. It is never dense, so the largest fits too."""
    model = dense(name, "meta", tiny, blocks, _dtype(device), **changes)
    _pack_linears(model.model, bits, device, code, effort)
    _pack_linears(model, 6, device, code, effort)
    for mlp in [part for block in model.model.layers for part in block.children() if hasattr(part, "experts")]:
        stacks = mlp.experts.gate_up_proj.shape, mlp.experts.down_proj.shape
        mlp.experts = Experts(*(random_trellis((m, n), bits, device, count, effort=effort) for count, m, n in stacks))
    model.model.rotary_emb = type(model.model.rotary_emb)(model.config).to(device)
    for module in model.modules():
        for name, empty in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
            if empty.is_meta:
                tensor = torch.ones_like(empty, device=device)
                tensor = tensor.normal_(std=0.02) if tensor.dim() > 1 and tensor.is_floating_point() else tensor
                setattr(module, name, torch.nn.Parameter(tensor) if name in module._parameters else tensor)
        if "Norm" in type(module).__name__:  # some add one to their weight
            model._init_weights(module)
    for block in model.model.layers if model.config.model_type == "gemma4_text" else ():
        block.self_attn.q_norm.weight.data /= block.self_attn.head_dim**0.5  # it has no other scale for its scores
    return model.eval()


def with_tied_table(model, bits=6):
    table = random_trellis(tuple(model.model.embed_tokens.weight.shape), bits, model.device, effort="fast", table=True)
    model.model.embed_tokens = QuantizedEmbedding(table.format, table.tensors)
    model.lm_head = TiedHead(model.model.embed_tokens)
    return model.eval()


def in_format(model, format):
    """Packs every block's linear layers; or only the experts if it has any, as in gpt-oss's own checkpoint."""
    if format == "bf16":
        return model
    if not format.startswith("trellis"):
        include = ["*experts*"] if hasattr(model.config, "num_local_experts") else []
        return quantize_model(model, QkitConfig(format, include=include))
    _pack_linears(model.model, int(format.split()[1]), model.device)
    return model.eval()
