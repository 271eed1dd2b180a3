"""Both products of gpt-oss-20b's experts in MXFP4, with biases and activation, beside triton_kernels."""

import importlib
from functools import cache, partial

import qkit_layouts as ql
import torch

from ._weights import random_codes, triton_kernels

DEVICES = ("cuda",)
TOP_K = 4


def in_float32(rows, counts, codes, biases):
    results = []
    for e, part in enumerate(rows.float().split(counts.tolist())):
        up, down = (ql.dequantize_mx(data[e], scales[e], dtype=torch.float32) for data, scales in codes)
        z = part @ up.T + biases[0][e]
        gate, linear = z[:, ::2].clamp(max=7), z[:, 1::2].clamp(-7, 7)
        results.append((gate * torch.sigmoid(1.702 * gate) * (linear + 1)) @ down.T + biases[1][e])
    return torch.cat(results)


def setup(device, experts, width, make_codes, tokens):
    x, logits = (torch.randn(tokens, size, device=device) for size in (width, experts))
    x, (chosen, ids) = x.bfloat16(), logits.topk(TOP_K)
    gates, counts = ids.flatten().argsort(stable=True).int(), ids.flatten().bincount(minlength=experts).int()
    gate_weights = chosen.softmax(1).flatten()[gates]
    codes, biases = make_codes(), [torch.randn(experts, n, device=device) for n in (2 * width, width)]
    want = in_float32(x[gates // TOP_K], counts, codes, biases) * gate_weights[:, None]

    def ours(w):
        h = ql.grouped_mxfp4_matmul(x, w[0], counts, gather=gates, top_k=TOP_K, bias=biases[0], activation="gpt-oss")
        return ql.grouped_mxfp4_matmul(h, w[1], counts, bias=biases[1], gate_weights=gate_weights)

    def theirs(peer):
        data, gather, _ = importlib.import_module("triton_kernels.routing").routing(logits, TOP_K)

        def run(w):
            h = peer.matmul(x, w[0], biases[0], data, gather_indx=gather, fused_activation=peer.GPT_OSS)
            return peer.matmul(h, w[1], biases[1], data, gammas=data.gate_scal)

        return run

    return {
        "ours": {"run": ours, "weights": lambda: [ql.MXFP4Weight.pack(*plain) for plain in codes]},
        "check": lambda got: (got, want, 1e-2),
        "peers": triton_kernels(device, theirs, codes, want),
        "bytes": int(counts.count_nonzero()) * 3 * width**2 * 17 // 32 + (1 + 3 * TOP_K) * x.nbytes,
        "flops": tokens * TOP_K * 6 * width**2,
    }


def cases(device, quick):
    experts, width = (8, 128) if quick else (32, 2880)
    codes = cache(lambda: [random_codes(device, experts, n, width) for n in (2 * width, width)])
    for tokens in (1, 16) if quick else (1, 16, 256, 4096):
        yield {
            "name": f"{experts} experts of width {width}",
            "params": {"tokens": tokens},
            "setup": partial(setup, device, experts, width, codes, tokens),
        }
