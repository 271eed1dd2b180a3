"""The whole layer in each of EXL3's codebooks, transforms included, beside a dense F.linear."""

from functools import partial

import torch

from ._matrix import EXL3, beside_dense, random_layer, title
from .layer import ours


def setup(device, shape, batch, K, codebook):
    x = torch.randn(batch, shape[1], device=device, dtype=torch.bfloat16 if device.type == "cuda" else torch.float32)
    layer = random_layer(device, shape, K, codebook)
    contender = ours(x, layer, 4e-4)  # a product may take `mul1`'s weights before their rounding to float16
    return beside_dense(x, shape, layer.trellis) | {"ours": contender, "check": contender["check"]}


def cases(device, quick):
    shape = (128, 128) if quick else (8192, 8192) if device.type == "cuda" else (4096, 4096)
    for codebook in EXL3:
        for batch in (1,) if quick else (1, 16):
            for K in (2,) if quick else (2, 4):
                yield {
                    "name": f"{title(shape)}, {codebook}",
                    "params": {"bits": K, "batch": batch},
                    "setup": partial(setup, device, shape, batch, K, codebook),
                }
