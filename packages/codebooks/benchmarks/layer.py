"""The whole byte-sum layer, transforms included, beside a dense F.linear, the `lattice` code and Humming."""

from functools import partial

import torch
from qkit_codebooks import reference, trellis_linear

from ._matrix import beside_dense, random_layer, title

# The shape, its batches, and whether Python's time counts on a GPU.
ON_GPU = [
    ((8192, 8192), (1, 16, 64, 128, 256, 4096), False),
    ((4096, 4096), (1,), False),
    ((8192, 8192), (1,), True),
]
ON_CPU = [((4096, 4096), (1, 8, 256), False), ((1536, 576), (1,), False)]
QUICK = [((64, 128), (1, 16), False)]


def ours(x, layer, in_float32=1e-5):
    trellis, *rest = layer
    tolerance = 3e-3 if x.itemsize == 2 else in_float32  # rounding the result to bfloat16 costs 1.7e-3
    return {
        "run": lambda weights: trellis_linear(x, weights, *rest),
        "weights": trellis.clone,
        "check": lambda got: (got, reference.trellis_linear(x.float(), *layer), tolerance),
    }


def humming(x, shape, bits, _):
    from humming.layer import HummingLayer

    weight, config = torch.randn(shape, device=x.device, dtype=x.dtype), {"dtype": f"int{bits}", "group_size": 128}

    def layer():
        made = HummingLayer(shape_n=shape[0], shape_k=shape[1], weight_config=config, torch_dtype=x.dtype).cuda()
        made.load_from_unquantized(weight)
        made.transform()
        return made

    return {"run": lambda made: made(x), "weights": layer, "bytes": weight.numel() * (bits + 1 / 8) / 8}


def setup(device, shape, batch, K):
    x = torch.randn(batch, shape[1], device=device, dtype=torch.bfloat16 if device.type == "cuda" else torch.float32)
    layer = random_layer(device, shape, K, "bytesum")
    case, contender = beside_dense(x, shape, layer.trellis), ours(x, layer)
    case["baselines"]["lattice"] = ours(x, random_layer(device, shape, K, "lattice"))
    bits = K if batch == 1 else 4
    peers = {f"humming, int{bits}": partial(humming, x, shape, bits)} if device.type == "cuda" and shape[0] > 64 else {}
    return case | {"ours": contender, "check": contender["check"], "peers": peers}


def cases(device, quick):
    for shape, batches, eager in QUICK if quick else ON_GPU if device.type == "cuda" else ON_CPU:
        for batch in batches:
            for K in (3,) if quick else (2, 3, 4):
                yield {
                    "name": title(shape) + ", eager" * eager,
                    "params": {"bits": K, "batch": batch},
                    "setup": partial(setup, device, shape, batch, K),
                    "eager": eager,
                }
