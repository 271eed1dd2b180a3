"""NF4 and MXFP4 in `Decoder`, beside bfloat16 in it: Llama-3-8B's and gpt-oss-20b's shapes, with random weights.

A step is the time that 64 more tokens add to a `generate` call with a prompt of 128. The check runs on two blocks of
the same width. "over MB" is what a call's peak holds beyond the weights and the cache.
"""

import functools
import gc
import statistics
import time

import torch
from qkit_modules import Decoder

from ._models import GPT_OSS, LLAMA_3, dense, in_format

FORMATS = {LLAMA_3: ("nf4", "mxfp4"), GPT_OSS: ("mxfp4",)}
BASELINES = {LLAMA_3: ("bf16",), GPT_OSS: ("bf16",)}
# The batch, the prompt and the tokens after the first.
JOBS = {"batch 1": (1, 128, 64), "batch 16": (16, 128, 64), "prefill": (1, 2048, 0)}
QUICK_JOBS = {"batch 1": (1, 4, 16), "prefill": (1, 16, 0)}


def generate(decoder, batch, prompt, new, **options):
    tokens = torch.randint(decoder.model.config.vocab_size, (batch, prompt), device=decoder.model.device)
    return decoder.generate(tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=new, **options)


@torch.no_grad()
def without_near_ties(model):
    """Between random experts, rounding decides so many choices that transformers' bfloat16 misses its own float32."""
    for name, bias in model.named_parameters():
        if name.endswith("router.bias"):
            bias[:4], bias[4:] = 0, -100
    return model


@torch.no_grad()
def agreement(decoder, batch, prompt):
    """The logits that it chose from, and those of transformers' own pass."""
    seen = []
    text = generate(decoder, batch, prompt, 5, logits_processor=[lambda _, logits: seen.append(logits) or logits])
    want = decoder.model(text[:, :-1], logits_to_keep=5).logits.float()
    return torch.stack(seen, 1), want, 0.04  # bfloat16 rounds about thirty times on the way, on both sides


def seconds(decoder, *job):
    times = []
    for _ in range(3):
        start = time.perf_counter()
        generate(decoder, *job).cpu()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def measured(model, held, batch, prompt, new):
    """`held` is the bytes that earlier suites left on the GPU, such as cuBLAS's workspaces."""
    decoder, on_gpu = Decoder(model), model.device.type == "cuda"
    generate(decoder, batch, prompt, new + 1)
    gc.collect()
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    first = seconds(decoder, batch, prompt, 1)
    figures = {"seconds": max(seconds(decoder, batch, prompt, new + 1) - first, 1e-9) / new if new else first}
    peak = (torch.cuda.max_memory_allocated() - held) / 1e6 if on_gpu else None  # before `state_dict` makes copies
    figures["weights MB"] = sum(tensor.nbytes for tensor in model.state_dict().values()) / 1e6
    if on_gpu:
        cache = sum({states.data_ptr(): states.nbytes for states in decoder._kept.cache.states}.values()) / 1e6
        figures |= {"peak MB": peak, "over MB": peak - figures["weights MB"] - cache}
    return figures


def cases(device, quick):
    jobs = QUICK_JOBS if quick else JOBS

    @functools.cache
    def checks(name, format):
        decoder = Decoder(in_format(without_near_ties(dense(name, device, quick, 2)), format))
        found = {job: agreement(decoder, *sizes[:2]) for job, sizes in jobs.items()}
        return {job: (got.cpu(), want.cpu(), tolerance) for job, (got, want, tolerance) in found.items()}

    @functools.cache
    def figures(name, format):
        """Of all jobs at once, since only one model fits the memory at a time."""
        gc.collect()
        held = torch.cuda.memory_allocated() if device.type == "cuda" else 0
        model = in_format(dense(name, device, quick, 2 if quick else None), format)
        return {job: measured(model, held, *sizes) for job, sizes in jobs.items()}

    def contender(name, format, job):
        return {"measure": lambda: figures(name, format)[job], "check": lambda _: checks(name, format)[job]}

    for name, formats in FORMATS.items():
        for job, (batch, prompt, new) in jobs.items():
            for format in formats:
                ours = contender(name, format, job)
                yield {
                    "name": f"{name}, {job}",
                    "params": {"format": format},
                    "ours": ours,
                    "check": ours["check"],
                    "baselines": {other: contender(name, other, job) for other in BASELINES[name]},
                    "items": (batch if new else prompt, "tokens"),
                }
