"""NF4 and int8 products, beside bitsandbytes and a dense F.linear."""

import copy
from functools import partial

import qkit_blockwise as qb
import torch
import torch.nn.functional as F

from ._inputs import randn


def nf4(device, side, rows, nested=False, eager=False):
    w, x = randn(device, side, side), randn(device, rows, side)

    def contender(library, tolerance):
        coded = library.functional.quantize_nf4(w, compress_statistics=nested)
        return {
            "run": lambda w: library.matmul_4bit(x, w[0].t(), w[1]),
            "weights": partial(copy.deepcopy, coded),
            "check": lambda got: (got, F.linear(x, library.functional.dequantize_4bit(*coded)), tolerance),
        }

    ours = contender(qb, 1e-2 if device.type == "cuda" else 1e-5)
    return {
        "check": ours.pop("check"),
        "ours": ours,
        "peers": {"bitsandbytes": partial(contender, tolerance=2e-2)},  # it may multiply in bfloat16 on any device
        "baselines": {"F.linear": {"run": partial(F.linear, x), "weights": w.clone, "bytes": w.nbytes + 2 * x.nbytes}},
        "bytes": side**2 // 2 + side**2 // 64 * (1 if nested else 4) + 2 * x.nbytes,
        "flops": 2 * rows * side**2,
        "eager": eager,
    }


def int8(device, side, rows):
    w = torch.randint(-127, 128, (side, side), dtype=torch.int8, device=device)
    x = w[:rows].flip(1)
    want = x[-16:].double() @ w.double().T

    def check(got):
        return got[-16:].double(), want, 0

    def contender(library):
        return {"run": partial(library.functional.int8_linear_matmul, x), "weights": w.clone, "check": check}

    return {
        "ours": contender(qb),
        "check": check,
        "peers": {"bitsandbytes": contender},
        "bytes": w.nbytes + 5 * x.nbytes,  # the result is int32
        "flops": 2 * rows * side**2,
    }


def cases(device, quick):
    on_gpu = device.type == "cuda"
    side = 256 if quick else 8192 if on_gpu else 4096
    for name, setup, batches in (
        ("NF4", nf4, (1, 16, 64, 256, 4096 if on_gpu else 1024)),
        ("NF4, nested scales", partial(nf4, nested=True), (1, 16)),
        ("NF4, nested scales, eager", partial(nf4, nested=True, eager=True), (1,) * on_gpu),
        ("int8", int8, (1, 16, 256, 4096) if on_gpu else (1, 16, 256)),
    ):
        for rows in batches[:2] if quick else batches:
            params = {"shape": f"{side} × {side}", "batch": rows}
            yield {"name": name, "params": params, "setup": partial(setup, device, side, rows)}
