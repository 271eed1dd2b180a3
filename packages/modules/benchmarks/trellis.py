"""Today's models in the default trellis code and EXL3's in `Decoder`, with random weights and the head at 6 bits.

Times are as in `decode`. The check runs on two blocks of the same width. The share of the ceiling counts the weights
and their products, and leaves out attention and its cache.
"""

import functools
import gc

import torch
from qkit_modules import Decoder

from ._models import LLAMA_3, LLAMA_3_LARGE, QWEN_MOE, dense, packed
from .decode import agreement, measured

DEVICES = ("cuda",)
# The batch, the prompt and the tokens after the first.
JOBS = {f"batch {batch}": (batch, 128, 64) for batch in (1, 16, 64, 128)}
JOBS |= {f"a prompt of {length}": (1, length, 0) for length in (128, 2048)}
# Each model's widths, and how many of the jobs it does. Only the first fits a GPU in bfloat16 with room to spare.
MODELS = {LLAMA_3: ((2, 4, "2 in mul1", "4 in mul1"), len(JOBS)), LLAMA_3_LARGE: ((2,), 1), QWEN_MOE: ((3,), 1)}


def weights_of_a_token(model):
    """How many it meets in the blocks, and how many in the head."""
    share = getattr(model.config, "num_experts_per_tok", 1) / getattr(model.config, "num_experts", 1)
    blocks = model.model.layers.named_parameters()
    return sum(p.numel() * (share if ".experts." in name else 1) for name, p in blocks), model.lm_head.weight.numel()


def cases(device, quick):
    def jobs(name):
        return {"batch 1": (1, 4, 4)} if quick else dict(list(JOBS.items())[: MODELS[name][1]])

    def build(name, bits, blocks):
        width, _, code = str(bits).partition(" in ")
        if bits == 16:
            return dense(name, device, quick, blocks)
        return packed(name, int(width), device, quick, blocks, code or "bytesum")

    @functools.cache
    def checks(name, bits):
        model = build(name, bits, 2)
        for block in model.model.layers if name == QWEN_MOE else ():
            block.mlp.gate.top_k = block.mlp.gate.num_experts  # between random experts, rounding decides many choices
        found = {job: agreement(Decoder(model), *sizes[:2]) for job, sizes in jobs(name).items()}
        return {job: (got.cpu(), want.cpu(), tolerance) for job, (got, want, tolerance) in found.items()}

    @functools.cache
    def figures(name, bits):
        gc.collect()
        held = torch.cuda.memory_allocated() if device.type == "cuda" else 0
        model = build(name, bits, 2 if quick else None)
        return {job: measured(model, held, *sizes) for job, sizes in jobs(name).items()}

    def contender(name, bits, job):
        return {"measure": lambda: figures(name, bits)[job], "check": lambda _: checks(name, bits)[job]}

    for name, (widths, _) in MODELS.items():
        blocks, head = weights_of_a_token(dense(name, "meta", quick, 2 if quick else None))
        dense_bytes = {"bytes": 2 * (blocks + head)}
        for job, (batch, prompt, new) in jobs(name).items():
            for bits in widths[:1] if quick else widths:
                ours = contender(name, bits, job)
                yield {
                    "name": f"{name}, {job}",
                    "params": {"bits": bits},
                    "ours": ours,
                    "check": ours["check"],
                    "baselines": {"bf16": contender(name, 16, job) | dense_bytes} if name == LLAMA_3 else {},
                    "bytes": (blocks * int(str(bits).split()[0]) + head * 6) / 8,
                    "flops": 2 * batch * (blocks * (1 if new else prompt) + head),
                    "items": (batch if new else prompt, "tokens"),
                }
