"""The product of one row in the codes with a table, without its transforms, beside a dense F.linear."""

from functools import partial

import torch
from qkit_codebooks import reference, trellis_matmul

from ._matrix import beside_dense, random_layer, title

DEVICES = ("cuda",)
SHAPES = (4096, 4096), (11008, 4096), (8192, 8192), (28672, 8192)


def setup(device, shape, K, mode):
    dtype, tolerance = (torch.float16, 1e-3) if device.type == "cuda" else (torch.float32, 1e-5)
    x, (trellis, tlut, *_, spec) = (
        torch.randn(1, shape[1], device=device, dtype=dtype),
        random_layer(device, shape, K, mode),
    )
    return beside_dense(x, shape, trellis) | {
        "ours": {"run": lambda weights: trellis_matmul(x, weights, tlut, spec), "weights": trellis.clone},
        "check": lambda got: (got, reference.trellis_matmul(x.float(), trellis, tlut, spec), tolerance),
    }


def cases(device, quick):
    shapes = [(64, 128)] if quick else SHAPES
    for name, mode in ("lattice", "lattice"), ("HYB", "quantlut_sym"):
        for shape in shapes:
            for K in (3,) if quick else (2, 3, 4):
                yield {
                    "name": name,
                    "params": {"bits": K, "shape": title(shape)},
                    "setup": partial(setup, device, shape, K, mode),
                }
