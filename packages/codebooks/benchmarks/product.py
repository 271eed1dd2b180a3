"""The trellis product without its transforms, beside a dense F.linear."""

from functools import partial

from ._matrix import setup, title

DEVICES = ("cuda",)
SHAPES = (2880, 2880), (4096, 4096), (11008, 4096), (8192, 8192), (28672, 8192)


def cases(device, quick):
    shapes = [(64, 128)] if quick else SHAPES
    for name, batch, mode, L, chosen in (
        ("lattice, batch 1", 1, "lattice", 16, shapes),
        ("lattice, batch 8", 8, "lattice", 16, shapes),
        ("lattice, L=12, batch 1", 1, "lattice", 12, shapes[1::2] or shapes),
        ("HYB, batch 1", 1, "quantlut_sym", 16, shapes[1::2] or shapes),
    ):
        for shape in chosen:
            for K in (3,) if quick else (2, 3, 4):
                yield {
                    "name": name,
                    "params": {"bits": K, "shape": title(shape)},
                    "setup": partial(setup, device, shape, batch, K, False, mode, L),
                }
