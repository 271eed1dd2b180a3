"""Small random models of real architectures, with a tokenizer."""

import random

import torch
from qkit_modules.hf.experts import dense_stack
from qkit_modules.hf.structure import dense_weight
from qkit_modules.hf.swap import packed_parts
from qkit_modules.layers import has_tied_head
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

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


def tiny_tokenizer():
    vocabulary = {char: i for i, char in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    core = Tokenizer(models.BPE(vocabulary, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>")


TEMPLATE = "{% for m in messages %}<s>{{ m.content[:12] }}:{% endfor %}"  # prompts are cut to suit the short context


def tiny_model(kind, **changes):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(kind, **_USUAL | ARCHITECTURES.get(kind, {}) | changes)
    )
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
