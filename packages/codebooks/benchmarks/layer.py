"""The whole trellis layer, transforms included, beside a dense F.linear."""

from functools import partial

from ._matrix import setup, title

# The shape, its batches, and whether Python's time counts on a GPU.
ON_GPU = [
    ((8192, 8192), (1, 16, 64, 256, 4096), False),
    ((4096, 4096), (1, 4096), False),
    ((11008, 4096), (1, 4096), False),
    ((8192, 8192), (1,), True),
]
ON_CPU = [((4096, 4096), (1, 8, 256), False), ((1536, 576), (1,), False)]
QUICK = [((64, 128), (1, 16), False)]


def cases(device, quick):
    for shape, batches, eager in QUICK if quick else ON_GPU if device.type == "cuda" else ON_CPU:
        for batch in batches:
            for K in (3,) if quick else (2, 3, 4):
                yield {
                    "name": title(shape) + ", eager" * eager,
                    "params": {"bits": K, "batch": batch},
                    "setup": partial(setup, device, shape, batch, K, True),
                    "eager": eager,
                }
