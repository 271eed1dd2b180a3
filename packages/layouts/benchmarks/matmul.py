"""The dense MXFP4 product, beside bfloat16 and triton_kernels."""

from functools import partial
from unittest import mock

import qkit_layouts as ql
import torch

from ._weights import random_codes, triton_kernels

DEVICES = ("cuda",)


def as_on_other_gpus(x, weight):
    with mock.patch("qkit_layouts._gpu.cuda.matmul.usable", return_value=False):
        return ql.mxfp4_matmul(x, weight)


def setup(device, side, rows, dtype, matmul, beside_peer):
    data, scales = random_codes(device, 1, side, side)
    x = torch.randn(rows, side, device=device, dtype=torch.bfloat16)
    plain = ql.dequantize_mx(data[0], scales[0], dtype=torch.bfloat16)
    want = x @ plain.T
    peers = triton_kernels(device, lambda peer: lambda w: peer.matmul(x, w[0]), [(data, scales)], want)
    dense = {"run": lambda w: x @ w.T, "weights": plain.clone, "bytes": plain.nbytes + 2 * x.nbytes}
    return {
        "ours": {"run": partial(matmul, x.to(dtype)), "weights": partial(ql.MXFP4Weight.pack, data[0], scales[0])},
        "check": lambda got: (got, want, 1e-2),
        "baselines": {"torch.mm": dense},
        "peers": peers if beside_peer else {},
        "bytes": data.nbytes + scales.nbytes + 2 * x.nbytes,
        "flops": 2 * rows * side**2,
    }


def cases(device, quick):
    side = 256 if quick else 8192
    for name, *options in (
        ("bfloat16", torch.bfloat16, ql.mxfp4_matmul, True),
        ("float16", torch.float16, ql.mxfp4_matmul, False),
        ("the portable Triton kernel", torch.bfloat16, as_on_other_gpus, False),
    ):
        for rows in (16,) if quick else (1, 16, 64, 256, 4096):
            params = {"shape": f"{side} × {side}", "rows": rows}
            yield {"name": name, "params": params, "setup": partial(setup, device, side, rows, *options)}
