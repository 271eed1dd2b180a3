"""One product of 32 NF4 experts, of which each token takes 4, beside dense experts."""

import copy
import itertools
from functools import partial

import qkit_blockwise as qb
import torch

from ._inputs import randn

EXPERTS, TOP_K = 32, 4


def setup(device, side, tokens):
    stack = randn(device, EXPERTS, side, side)
    coded, x = qb.quantize_nf4(stack), randn(device, TOP_K * tokens, side)
    dense = qb.dequantize_4bit(*coded)
    counts = torch.rand(tokens, EXPERTS).topk(TOP_K).indices.flatten().bincount(minlength=EXPERTS)
    bounds = itertools.pairwise([0, *counts.cumsum(0).tolist()])
    spans = {e: slice(begin, end) for e, (begin, end) in enumerate(bounds) if begin < end}
    counts, ends = counts.int().to(device), counts.cumsum(0).int().to(device)
    read = len(spans) * side**2
    baselines = {
        "torch._grouped_mm": {
            "run": lambda w: torch._grouped_mm(x, w.mT, ends),
            "weights": dense.clone,
            "bytes": read * dense.itemsize + 2 * x.nbytes,
        }
    }
    if device.type == "cpu":
        singles = [(x[span], *qb.quantize_nf4(stack[e])) for e, span in spans.items()]
        baselines["a loop of matmul_4bit"] = lambda: torch.cat([qb.matmul_4bit(*each) for each in singles])
    return {
        "ours": {"run": lambda w: qb.grouped_matmul_4bit(x, *w, counts), "weights": partial(copy.deepcopy, coded)},
        "check": lambda got: (got, torch.cat([x[span] @ dense[e].T for e, span in spans.items()]), 1e-2),
        "baselines": baselines,
        "bytes": read * 9 // 16 + 2 * x.nbytes,
        "flops": 2 * len(x) * side**2,
    }


def cases(device, quick):
    on_gpu = device.type == "cuda"
    side = 64 if quick else 2880 if on_gpu else 1024
    for tokens in (1, 16, 256, 4096) if on_gpu and not quick else (1, 16):
        yield {"name": f"{side} × {side}", "params": {"tokens": tokens}, "setup": partial(setup, device, side, tokens)}
