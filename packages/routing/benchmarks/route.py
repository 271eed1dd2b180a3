"""Top-k routing of bfloat16 logits, beside triton_kernels.

Its release 3.5.1 is the folder vllm/third_party/triton_kernels in the wheel of vllm 0.35.0; PyPI's is another project.
"""

import importlib
from functools import partial

import qkit_routing as qr
import torch

DEVICES = ("cuda",)


def peak_megabytes(run):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    run()
    return {"peak MB": (torch.cuda.max_memory_allocated() - before) / 1e6}


def setup(device, tokens, experts, k, eager=False, large=False):
    logits = torch.randn(tokens, experts, device=device).bfloat16()
    run = partial(qr.routing, logits, k)

    def check(routed):
        (data, gather, _), (want, want_gather, _) = routed, qr.routing_torch(logits, k)
        return [
            (gather.src_indx, want_gather.src_indx, 0),
            (data.expt_data.block_pid_map[32], want.expt_data.block_pid_map[32], 0),
            (torch.isclose(data.gate_scal, want.gate_scal, rtol=1.6e-2, atol=1e-5).sum().item(), tokens * k, 0),
        ]

    def theirs(_):
        return partial(importlib.import_module("triton_kernels.routing").routing, logits, k)

    on_gpu = device.type == "cuda"
    return {
        "ours": {"run": run, "figures": partial(peak_megabytes, run)} if large and on_gpu else run,
        "check": check,
        "peers": {"triton_kernels": theirs} if on_gpu and not large else {},
        "bytes": logits.nbytes + tokens * k * 10,  # a weight and two indices for each choice
        "items": (tokens, "tokens"),
        "eager": eager,
    }


def cases(device, quick):
    def case(name, tokens, experts, k, **options):
        params = {"experts": experts, "k": k, "tokens": tokens}
        return {"name": name, "params": params, "setup": partial(setup, device, tokens, experts, k, **options)}

    for name, sizes in ("in a graph", (1, 16, 256, 4096, 65536)), ("eager", (1, 256, 4096)):
        for experts, k in [(32, 4)] if quick else [(32, 4), (128, 4), (256, 8)]:
            for tokens in sizes[:2] if quick else sizes:
                yield case(name, tokens, experts, k, eager=name == "eager")
    for tokens in (1000,) if quick else (125_000, 1_000_000):
        yield case("many tokens", tokens, 128, 4, large=True)
