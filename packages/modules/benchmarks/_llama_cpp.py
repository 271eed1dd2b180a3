"""llama.cpp's own benchmark, as a black box, on a GGUF file of random weights."""

import json
import os
import shutil
import subprocess

import numpy as np


def program():
    """QKIT_LLAMA_BENCH names it, or else it is on the path."""
    return shutil.which(os.environ.get("QKIT_LLAMA_BENCH") or "llama-bench")


def write(gguf, path, config, kind):
    """A Llama whose blocks have that type of weights. Its tied head is Q6_K, as llama-quantize leaves it."""
    writer, width, inner = gguf.GGUFWriter(path, "llama"), config.hidden_size, config.intermediate_size
    settings = {"context_length": 4096, "embedding_length": width, "feed_forward_length": inner}
    settings |= {"block_count": config.num_hidden_layers, "vocab_size": config.vocab_size, "tokenizer_model": "none"}
    settings |= {"head_count": config.num_attention_heads, "head_count_kv": config.num_key_value_heads}
    for name, value in (settings | {"layer_norm_rms_eps": 1e-5}).items():
        getattr(writer, f"add_{name}")(value)

    def add(name, rows, columns, kind):
        weights, size = gguf.GGML_QUANT_SIZES[kind := gguf.GGMLQuantizationType[kind]]
        words = np.random.default_rng(0).integers(1 << 16, size=(rows, columns // weights * size // 2), dtype=np.uint16)
        # Any word may be a float16 scale, so each is a small normal number.
        writer.add_tensor(f"{name}.weight", (words & 0x3FF | 0x400).view(np.uint8), raw_dtype=kind)

    keys = config.num_key_value_heads * config.head_dim
    shapes = {"attn_q": (width, width), "attn_k": (keys, width), "attn_v": (keys, width), "attn_output": (width, width)}
    shapes |= {"ffn_gate": (inner, width), "ffn_up": (inner, width), "ffn_down": (width, inner)}
    add("token_embd", config.vocab_size, width, "Q6_K")
    blocks = [f"blk.{number}" for number in range(config.num_hidden_layers)]
    for name in ("output", *(f"{block}.{part}" for block in blocks for part in ("attn", "ffn"))):
        writer.add_tensor(f"{name}_norm.weight", np.ones(width, np.float32))
    for block in blocks:
        for name, shape in shapes.items():
            add(f"{block}.{name}", *shape, kind)
    finish(writer)


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def seconds(path, threads, prompt, new):
    """For the prompt, and for each new token. It warms up first."""
    options = ["-m", path, "-t", threads, "-p", prompt, "-n", new, "-r", 1, "-ngl", 0, "-o", "json"]
    read, written = json.loads(subprocess.run([program(), *map(str, options)], check=True, capture_output=True).stdout)
    return prompt / read["avg_ts"], 1 / written["avg_ts"]
