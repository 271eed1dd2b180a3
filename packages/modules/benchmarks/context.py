"""Llama-3-8B's shape at 4 bits and 32,768 tokens, with a packed cache beside the 16-bit one.

"attention" is one block's, for one new token. A step is timed after a whole prompt, whose time and peak are figures of
the same case. The check of a step runs on two blocks of the same width.
"""

import functools
import gc
import statistics
import time

import torch
from qkit_modules import Decoder
from qkit_modules.decoding import Attention, ops, reference, storage
from qkit_modules.decoding.parts import Cache

from ._models import LLAMA_3, packed
from .decode import agreement, generate

DEVICES = ("cuda",)
STEPS = 64


def attention_case(device, length, bits):
    """Its bytes are the cache's."""
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    balance = None if bits == 16 else torch.ones(3, 8, 128, device=device)
    attention = Attention(32, 8, 128, 128**-0.5, bits=bits, balance=balance)
    counters = (torch.tensor(each, dtype=torch.int32, device=device) for each in ([0], [length - 1], [0], [0] * 8))
    cache, (shape, kind) = (
        Cache([], torch.rand(length, 128, device=device), *counters),
        storage.layout(attention, 1, length, dtype),
    )
    states, qkv = torch.empty(shape, dtype=kind, device=device), torch.randn(1, 1, 48 * 128, device=device, dtype=dtype)
    storage.write(states, attention, 0, cache.padding, *torch.randn(2, 1, 8, length, 128, device=device))
    return {
        "ours": {"run": lambda own: ops.attend(qkv, attention, own, cache), "weights": states.clone},
        "check": lambda got: (got, reference.attend(qkv.float(), attention, states, cache), 0.02),
        "bytes": states.nbytes,
    }


class Clock:
    """A streamer that notes when the prompt went in, and when each token came."""

    def __init__(self):
        self.times = []

    def put(self, _):
        self.times.append(time.perf_counter())

    def end(self):
        pass


def measured(device, quick, length, bits):
    gc.collect()
    held = torch.cuda.memory_allocated() if device.type == "cuda" else 0
    decoder = Decoder(packed(LLAMA_3, 4, device, quick, 2 if quick else None), cache_bits=bits)
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    for _ in range(2):  # the first compiles
        generate(decoder, 1, length - STEPS, STEPS, streamer=(clock := Clock()))
    prompt, *steps = torch.tensor(clock.times, dtype=torch.float64).diff().tolist()
    figures = {"seconds": statistics.median(steps), "prompt s": prompt}
    figures["cache MB"] = sum(states.nbytes for states in decoder._kept.cache.states) / 1e6
    return figures | ({"peak MB": (torch.cuda.max_memory_allocated() - held) / 1e6} if device.type == "cuda" else {})


def cases(device, quick):
    length = 96 if quick else 32768
    figures = functools.cache(functools.partial(measured, device, quick, length))

    def check(bits, _):
        """A step of the codes is about three times this share of a usual feature."""
        got, want, tolerance = agreement(Decoder(packed(LLAMA_3, 4, device, quick, 2), cache_bits=bits), 1, 16)
        return got, want, tolerance + 3 * storage.STEP.get(bits, 0)

    for bits in (16, 8, 4):
        yield {
            "name": "attention",
            "params": {"bits": bits},
            "setup": functools.partial(attention_case, device, length, bits),
        }
    for bits in (8, 4):
        yield {
            "name": "a step",
            "params": {"bits": bits},
            "ours": {"measure": functools.partial(figures, bits)},
            "check": functools.partial(check, bits),
            "baselines": {
                "16 bits": {"measure": functools.partial(figures, 16), "check": functools.partial(check, 16)}
            },
            "items": (1, "tokens"),
        }
