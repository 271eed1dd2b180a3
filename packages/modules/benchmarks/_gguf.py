"""A Llama or a Granite mixture through llama.cpp's own quantizer and back, so that one scorer can judge both sides.

It needs the `gguf` package, and `llama-imatrix` and `llama-quantize` in the folder of `llama-bench`.
"""

import importlib
import subprocess
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from . import _llama_cpp

IMPORTANCE_WINDOWS = 32  # of 512 tokens, which is as many as our jobs sample
# GGUF's settings, and the config's names for them. A Llama has none of the last six.
SETTINGS = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "block_count": "num_hidden_layers",
    "head_count": "num_attention_heads",
    "head_count_kv": "num_key_value_heads",
    "layer_norm_rms_eps": "rms_norm_eps",
    "expert_count": "num_local_experts",
    "expert_used_count": "num_experts_per_tok",
    "logit_scale": "logits_scaling",
    **{f"{part}_scale": f"{part}_multiplier" for part in ("attention", "embedding", "residual")},
}


def views(model):
    """The model's weights under GGUF's names, as views whose order is GGUF's. The head must be tied."""
    found = {"token_embd": model.model.embed_tokens.weight, "output_norm": model.model.norm.weight}
    for number, block in enumerate(model.model.layers):
        attention = block.self_attn
        own = {"attn_norm": block.input_layernorm.weight, "ffn_norm": block.post_attention_layernorm.weight}
        own |= {"attn_v": attention.v_proj.weight, "attn_output": attention.o_proj.weight}
        for part in "qk":  # llama.cpp rotates neighbouring features, and transformers the two halves of a head
            halves = getattr(attention, f"{part}_proj").weight.unflatten(0, (-1, 2, attention.head_dim // 2))
            own[f"attn_{part}"] = halves.transpose(1, 2)
        if moe := getattr(block, "block_sparse_moe", None):
            own["ffn_gate_exps"], own["ffn_up_exps"] = moe.experts.gate_up_proj.chunk(2, 1)
            own["ffn_down_exps"], (own["ffn_gate_inp"],) = moe.experts.down_proj, moe.router.parameters()
        else:
            own |= {f"ffn_{part}": getattr(block.mlp, f"{part}_proj").weight for part in ("gate", "up", "down")}
        found |= {f"blk.{number}.{name}": view for name, view in own.items()}
    return {f"{name}.weight": view.detach() for name, view in found.items()}


def write(gguf, path, model, tokenizer):
    config = model.config
    writer = gguf.GGUFWriter(path, config.model_type)
    settings = {name: getattr(config, key) for name, key in SETTINGS.items() if hasattr(config, key)}
    settings |= {"rope_freq_base": config.rope_parameters["rope_theta"]}
    settings |= {"tokenizer_model": "gpt2", "tokenizer_pre": "smollm"}
    tokens, kinds = range(config.vocab_size), (gguf.TokenType.NORMAL, gguf.TokenType.CONTROL)
    special = tokenizer.added_tokens_decoder
    settings["token_list"] = tokenizer.convert_ids_to_tokens(tokens)
    settings["token_types"] = [kinds[token in special] for token in tokens]
    for name, value in settings.items():
        getattr(writer, f"add_{name}")(value)
    tokenizer.save_pretrained(folder := path.with_suffix(".tokenizer"))
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer)
    for name, view in views(model).items():
        dtype = torch.float32 if "norm" in name or "gate_inp" in name else torch.float16
        writer.add_tensor(name, (view.flatten(0, -2) if view.dim() == 4 else view).to(dtype).contiguous().numpy())
    _llama_cpp.finish(writer)


def run(name, *arguments):
    program = Path(_llama_cpp.program()).resolve().with_name(name)
    subprocess.run([program, *map(str, arguments)], check=True, capture_output=True)


def quantize(name, kind, text, folder):
    """Writes FOLDER.gguf, whose size counts, and in FOLDER a dense model with its values."""
    gguf, threads = importlib.import_module("gguf"), torch.get_num_threads()
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(name, dtype=torch.float16),
        AutoTokenizer.from_pretrained(name),
    )
    source, importance, packed = (folder.with_name(f"{stem}.gguf") for stem in ("source", "importance", folder.name))
    if not importance.exists():
        write(gguf, source, model, tokenizer)
        run("llama-imatrix", "-m", source, "-f", text, "-o", importance, "--chunks", IMPORTANCE_WINDOWS, "-t", threads)
    run("llama-quantize", "--imatrix", importance, source, packed, kind, threads)
    targets = views(model)
    for tensor in gguf.GGUFReader(packed).tensors:
        view = targets.pop(tensor.name)
        view.copy_(torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type)).view(view.shape))
    if targets:
        raise ValueError(f"{packed} must hold every weight, but lacks {sorted(targets)}")
    tokenizer.save_pretrained(folder)
    model.save_pretrained(folder)
