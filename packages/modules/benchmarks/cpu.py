"""Whole models on a CPU, with random weights: Llama-3.2-1B's shape beside llama.cpp, and Granite's beside float32.

The head is tied and has 6 bits. Each time is the median of rounds in which both sides take turns, on equal threads. A
step is the time that each of 16 more tokens adds to a call. llama.cpp takes part if the `gguf` package is installed,
and `llama-bench` is on the path or is named by QKIT_LLAMA_BENCH. It must be built for the machine, with GGML_NATIVE.
"""

import functools
import importlib.util
import statistics
import tempfile
import time
from pathlib import Path

import torch
from qkit_modules import Decoder

from . import _llama_cpp
from ._models import GRANITE, LLAMA_SMALL, dense, packed, with_tied_table
from .decode import agreement, generate

DEVICES = ("cpu",)
AGAINST = {2: ("IQ2_XXS", "Q2_K"), 3: ("IQ3_XXS", "Q3_K"), 4: ("Q4_K",)}
JOBS = "a prompt", "a step"


def our_seconds(decoder, prompt, new):
    def whole(*job):
        start = time.perf_counter()
        generate(decoder, 1, *job)
        return time.perf_counter() - start

    return whole(prompt, 1), max(whole(1, new + 1) - whole(1, 1), 1e-9) / new


def bytes_of_a_step(model):
    share = getattr(model.config, "num_experts_per_tok", 1) / getattr(model.config, "num_local_experts", 1)
    return sum(t.nbytes * (share if ".experts." in name else 1) for name, t in model.state_dict().items())


def cases(device, quick):
    prompt, new, rounds, blocks = (8, 2, 1, 2) if quick else (128, 16, 5, None)
    has_peer = not quick and _llama_cpp.program() and importlib.util.find_spec("gguf")

    def ours(name, bits, blocks):
        return with_tied_table(packed(name, bits, device, quick, blocks, effort="fast"))

    @functools.cache
    def figures(name, bits):
        model, threads = ours(name, bits, blocks), torch.get_num_threads()
        sides = {"ours": functools.partial(our_seconds, Decoder(model), prompt, new)}
        sizes = {"ours": bytes_of_a_step(model)}
        with tempfile.TemporaryDirectory() as folder:
            if name == GRANITE:
                sides["float32"] = functools.partial(
                    our_seconds, Decoder(dense(name, device, quick, blocks)), prompt, new
                )
            for side in sides.values():
                side()
            for kind in AGAINST[bits] if has_peer and name == LLAMA_SMALL else ():
                _llama_cpp.write(importlib.import_module("gguf"), path := Path(folder, kind), model.config, kind)
                sides[kind], sizes[kind] = (
                    functools.partial(_llama_cpp.seconds, path, threads, prompt, new),
                    path.stat().st_size,
                )
            times = zip(*([side() for side in sides.values()] for _ in range(rounds)), strict=True)
            return {
                side: [*map(statistics.median, zip(*own, strict=True))] for side, own in zip(sides, times, strict=True)
            }, sizes

    @functools.cache
    def check(name, bits):
        model = ours(name, bits, 2)
        for block in model.model.layers if name == GRANITE else ():  # all experts, so no near ties
            block.block_sparse_moe.router.top_k = model.config.num_local_experts
        # A long prompt rounds the weights of 14 products to 8 bits, by 0.74% each.
        return [(*agreement(Decoder(model), 1, length)[:2], error) for length, error in ((4, 5e-3), (prompt, 0.028))]

    def timed(name, bits, job, side):
        def measure():
            times, sizes = figures(name, bits)
            read = {"GB/s": sizes[side] / times[side][job] / 1e9} if job and side in sizes else {}
            return {"seconds": times[side][job], **read}

        return {"measure": measure}

    for name, bits in [*((LLAMA_SMALL, bits) for bits in AGAINST), (GRANITE, 4)]:
        for job, label in enumerate(JOBS):
            own = functools.partial(timed, name, bits, job)
            others = ["float32"] if name == GRANITE else AGAINST[bits] if has_peer else ()
            yield {
                "name": f"{name}, {label}",
                "params": {"bits": bits},
                "ours": own("ours"),
                "check": lambda _, name=name, bits=bits: check(name, bits),
                "baselines": {side if name == GRANITE else f"llama.cpp {side}": own(side) for side in others},
                "items": (1 if job else prompt, "tokens"),
            }
