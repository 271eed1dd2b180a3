"""Each architecture that has fused blocks, at 4 bits and batch 1, with random weights and the head at 6 bits.

The baseline is bfloat16 in transformers' own forward pass, over its static cache and in a CUDA graph. Times are as in
`decode`. The check runs on a few blocks of the same width.
"""

import functools
import gc
import inspect
import statistics
import time

import torch
from qkit_modules import Decoder
from qkit_modules.decoding import Replayed
from qkit_modules.generation.static import CACHE_NAMES
from transformers.cache_utils import StaticCache, StaticLayer, StaticSlidingWindowLayer

from ._models import FAMILIES, dense, packed
from .decode import agreement, measured

DEVICES = ("cuda",)
PROMPT, NEW = 128, 64


def few_blocks(name):
    """Settings that keep every kind of block. Rounding decides between random experts, so a token takes all eight."""
    kind, _ = FAMILIES[name]
    if kind == "gemma4_text":
        return {"num_kv_shared_layers": 2, "layer_types": ["sliding_attention", "full_attention"] * 2}
    if kind == "qwen3_next":
        return {"num_experts": 8, "num_experts_per_tok": 8}
    experts = {"n_routed_experts": 8, "num_experts_per_tok": 8, "n_group": 1, "topk_group": 1}
    return experts if "moe" in kind or "deepseek" in kind else {}


@torch.inference_mode()
def in_transformers(model):
    """The seconds of a step."""
    cache = StaticCache(config=model.config, max_cache_len=2 * PROMPT)
    for i, layer in enumerate(cache.layers):  # a sliding layer counts in Python, and this text fits its window
        cache.layers[i] = StaticLayer(2 * PROMPT) if type(layer) is StaticSlidingWindowLayer else layer
    named = next(name for name in CACHE_NAMES if name in inspect.signature(model.forward).parameters)
    position = torch.zeros(1, 1, dtype=torch.long, device=model.device)

    def step(tokens):
        positions = position + torch.arange(tokens.shape[1], device=tokens.device)
        position.add_(tokens.shape[1])
        return model(tokens, position_ids=positions, logits_to_keep=1, use_cache=True, **{named: cache}).logits

    logits, replayed, times = step(torch.randint(1000, (1, PROMPT), device=model.device)), Replayed(step), []
    for _ in range(8):
        start = time.perf_counter()
        for _ in range(NEW // 8):
            logits = replayed(logits.argmax(-1))
        logits.cpu()
        times.append((time.perf_counter() - start) / (NEW // 8))
    assert replayed.captured
    return {"seconds": statistics.median(times)}


def cases(device, quick):
    def emptied():
        gc.collect()
        torch.cuda.empty_cache()
        return torch.cuda.memory_allocated()

    def ours(name):
        held = emptied()
        return measured(packed(name, 4, device, blocks=4 if quick else None), held, 1, PROMPT, NEW)

    def theirs(name):
        emptied()
        return in_transformers(dense(name, device, blocks=4 if quick else None))

    def check(name, _):
        got, want, tolerance = agreement(Decoder(packed(name, 4, device, blocks=4, **few_blocks(name))), 1, PROMPT)
        return got.cpu(), want.cpu(), tolerance

    for name in list(FAMILIES)[: 1 if quick else None]:
        yield {
            "name": name,
            "params": {"bits": 4},
            "ours": {"measure": functools.partial(ours, name)},
            "check": functools.partial(check, name),
            "baselines": {"bf16 in transformers": {"measure": functools.partial(theirs, name)}},
            "items": (1, "tokens"),
        }
