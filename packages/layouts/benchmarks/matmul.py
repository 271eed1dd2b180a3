"""The dense MXFP4 product, beside a dense one and triton_kernels."""

from functools import partial

import qkit_layouts as ql
import torch

from ._weights import random_codes, triton_kernels

DEVICES = ("cuda",)


def setup(device, side, rows, dtype):
    data, scales = random_codes(device, 1, side, side)
    x = torch.randn(rows, side, device=device, dtype=dtype)
    plain = ql.dequantize_mx(data[0], scales[0], dtype=dtype)
    want = x @ plain.T
    peers = triton_kernels(device, lambda peer: lambda w: peer.matmul(x, w[0]), [(data, scales)], want)
    dense = {"run": lambda w: x @ w.T, "weights": plain.clone, "bytes": plain.nbytes + 2 * x.nbytes}
    return {
        "ours": {"run": partial(ql.mxfp4_matmul, x), "weights": partial(ql.MXFP4Weight.pack, data[0], scales[0])},
        "check": lambda got: (got, want, 1e-2),
        "baselines": {"torch.mm": dense},
        "peers": peers if dtype == torch.bfloat16 else {},
        "bytes": data.nbytes + scales.nbytes + 2 * x.nbytes,
        "flops": 2 * rows * side**2,
    }


def cases(device, quick):
    side = 256 if quick else 8192
    for name in ("bfloat16", "float16"):
        for rows in (16,) if quick else (1, 16, 64, 256, 4096):
            params = {"shape": f"{side} × {side}", "rows": rows}
            yield {"name": name, "params": params, "setup": partial(setup, device, side, rows, getattr(torch, name))}
