"""Small random models of real architectures, with a tokenizer."""

import copy
import random

import torch
from qkit_modules.hf.experts import dense_stack
from qkit_modules.hf.structure import dense_weight
from qkit_modules.hf.swap import packed_parts
from qkit_modules.layers import has_tied_head
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedTokenizerFast

TEXT = "".join(random.Random(0).choices(["the ", "quick ", "trellis ", "naïve ", "bits, ", "code.\n", "42 "], k=600))

_USUAL = {
    "vocab_size": 258,
    "hidden_size": 64,
    "intermediate_size": 112,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "max_position_embeddings": 96,
    "bos_token_id": 256,
    "eos_token_id": 257,
    "pad_token_id": None,
    "initializer_range": 0.08,
}
_WINDOWS = {"head_dim": 32, "sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
ARCHITECTURES = {
    "llama": {"tie_word_embeddings": True},
    "qwen2": {},  # biases, and an untied head
    "gemma3_text": _WINDOWS,  # a mask and rotary frequencies per kind of block
    "gpt2": {},  # Conv1D
    "gpt_neox": {},  # its head is renamed on loading
    "opt": {"ffn_dim": 112, "word_embed_proj_dim": 48, "init_std": 0.08},  # linear layers outside the blocks
    "falcon": {"multi_query": False},  # a subclass of nn.Linear, and blocks that return tuples
    "mixtral": {"num_local_experts": 4},  # stacked experts, renamed on loading
    "qwen3": {"head_dim": 32},
    "qwen3_moe": {"head_dim": 32, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 48},
    "deepseek_v3": {  # a dense block, then shared experts; all are chosen, since random scores are near ties
        "n_routed_experts": 4,
        "num_experts_per_tok": 4,
        "n_group": 2,
        "topk_group": 2,
        "first_k_dense_replace": 1,
        "moe_intermediate_size": 48,
        "kv_lora_rank": 48,
        "q_lora_rank": 48,
        **dict.fromkeys(("qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"), 32),
    },
    "gpt_oss": _WINDOWS | {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 96},  # transposed
    "mamba": {},  # no attention, and weights read directly
}
_LATENT = {
    key: ARCHITECTURES["deepseek_v3"][key] for key in ARCHITECTURES["deepseek_v3"] if key.endswith(("rank", "dim"))
}
_GROUPED = {"n_routed_experts": 8, "num_experts_per_tok": 2, "n_group": 2, "topk_group": 1, "moe_intermediate_size": 48}
_ROUTED = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 48}
_SHARED = _ROUTED | {"shared_expert_intermediate_size": 48}
_DELTA = {"head_dim": 32, "layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2}
_DELTA |= {"linear_num_value_heads": 4, "linear_key_head_dim": 16, "linear_value_head_dim": 24}
_GEMMA_4 = _WINDOWS | {"global_head_dim": 64, "vocab_size_per_layer_input": 258, "pad_token_id": 0}


def _in_three_dimensions(*sections, **more):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [*sections], **more}}


_QWEN_3_5 = _DELTA | _in_three_dimensions(2, 1, 1, partial_rotary_factor=0.25)
# Settings for more architectures, which only some tests go through.
OTHERS = {
    "gemma4_text": _GEMMA_4
    | {"num_hidden_layers": 4, "layer_types": _WINDOWS["layer_types"] * 2, "num_kv_shared_layers": 2}
    | {"hidden_size_per_layer_input": 32},
    "gemma2": _WINDOWS,
    "glm": {"head_dim": 32},
    "glm4": {"head_dim": 32},
    "glm4_moe": _GROUPED | {"head_dim": 32, "use_qk_norm": True, "routed_scaling_factor": 2.5},
    "glm4_moe_lite": _GROUPED | _LATENT | {"q_lora_rank": None, "qk_rope_head_dim": 16, "v_head_dim": 24},
    "llama4_text": {"head_dim": 32, "intermediate_size_mlp": 112, "intermediate_size": 48, "num_local_experts": 4},
    "qwen2_vl_text": _in_three_dimensions(6, 5, 5),
    "qwen2_5_vl_text": _in_three_dimensions(6, 5, 5),
    "qwen3_vl_text": {"head_dim": 32} | _in_three_dimensions(6, 5, 5),
    "qwen3_vl_moe_text": {"head_dim": 32} | _in_three_dimensions(6, 5, 5) | _ROUTED,
    "qwen3_5_text": _QWEN_3_5,
    "qwen3_5_moe_text": _QWEN_3_5 | _SHARED,
    "qwen3_next": _DELTA | _SHARED,
}
_TOWER = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1, "num_attention_heads": 2}
_SQUARE = _TOWER | {"image_size": 28, "patch_size": 14}
_QWEN_TOWER = {"depth": 1, "hidden_size": 64, "intermediate_size": 96, "num_heads": 2, "out_hidden_size": 64}
_QWEN_TOWER |= {"patch_size": 2, "embed_dim": 64, "deepstack_visual_indexes": [0], "fullatt_block_indexes": [0]}
_QWEN_MARKS = {"image_token_id": 5, "video_token_id": 4, "vision_start_token_id": 6, "vision_end_token_id": 7}
# For each model with a vision tower: its text part's type, the tower's settings, and its own.
COMPOSITES = {
    "gemma3": ("gemma3_text", _SQUARE, {"mm_tokens_per_image": 4, "image_token_index": 5}),
    "gemma4": (
        "gemma4_text",
        _TOWER | {"num_key_value_heads": 2, "head_dim": 32, "position_embedding_size": 64},
        {"audio_config": None, "image_token_id": 5},
    ),
    "llama4": (
        "llama4_text",
        _SQUARE
        | {"intermediate_size": 256}
        | dict.fromkeys(("vision_output_dim", "projector_input_dim", "projector_output_dim"), 64),
        {},
    ),
    "llava": (
        "llama",
        _SQUARE | {"model_type": "clip_vision_model"},
        {"image_token_index": 5, "vision_feature_layer": -1},
    ),
    "mistral3": ("mistral", _SQUARE | {"model_type": "pixtral", "head_dim": 32}, {}),
    **{
        kind: (f"{kind}_text", _QWEN_TOWER, _QWEN_MARKS)
        for kind in ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")
    },
}


def tiny_tokenizer():
    vocabulary = {char: i for i, char in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    core = Tokenizer(models.BPE(vocabulary, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>")


TEMPLATE = "{% for m in messages %}<s>{{ m.content[:12] }}:{% endfor %}"  # prompts are cut to suit the short context


def tiny_model(kind, **changes):
    torch.manual_seed(0)
    text, tower, own = COMPOSITES.get(kind, (kind, None, None))
    settings = copy.deepcopy(_USUAL | (ARCHITECTURES | OTHERS).get(text, {}) | changes)
    if tower is None:
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **settings))
    else:
        parts = {"text_config": settings | {"model_type": text}, "vision_config": dict(tower)}
        model = AutoModelForImageTextToText.from_config(AutoConfig.for_model(kind, **parts, **own))
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter, std=0.05)
    return model.eval()


def save_tiny(kind, folder, dtype=torch.bfloat16, template=None, **changes):
    tiny_model(kind, **changes).to(dtype).save_pretrained(folder)
    (tokenizer := tiny_tokenizer()).chat_template = template
    tokenizer.save_pretrained(folder)
    return folder


def with_decoded_weights(dense, packed):
    """Gives a dense model the weights that a quantized one stands for."""
    with torch.no_grad():
        for name, (module, part) in packed_parts(packed).items():
            owner = dense.get_submodule(name.rpartition(".")[0] if part else name)
            if owner in (dense.get_output_embeddings(), dense.get_input_embeddings()) and not has_tied_head(packed):
                owner.weight = torch.nn.Parameter(owner.weight.clone())
            target = dense_stack(owner, part) if part else dense_weight(owner)
            target.copy_(module.parts[part].format.dequantize(module.tensors(part)))
    return dense


def rel(got, want):
    assert got.shape == want.shape
    return ((got.double() - want.double()).norm() / want.double().norm()).item()
