"""The tail-biting search on unit Gaussians in tiles of 256, with its mean squared error."""

from functools import cache, partial

import torch
from qkit_codebooks import Codebook, reference

CODES = {
    "bytesum": (2, 0),
    "lattice": (2, 9),
    "quantlut_sym": (2, 9),
    "3inst": (1, 0),
    "mul1": (1, 0),
}  # V, and the table's bits
CHECKED_TILES = 4


def distortion(book, x):
    """At the best of five input scales."""
    rms = book.values(x.device).float().square().mean().sqrt()
    gains = rms * torch.tensor([0.8, 0.85, 0.9, 0.95, 1.0], device=x.device)
    return {"MSE": min((book.quantize(x * gain)[0] / gain - x).square().mean().item() for gain in gains)}


def in_pytorch(book, x):
    values, K, V = book.values(x.device), book.code.K, book.code.V
    overlap = reference.viterbi(x.roll(128, 1), values, K)[:, 128 // V] >> (K * V)
    return reference.viterbi(x, values, K, overlap)


def check(book, x, result):
    """The paths survive packing, and are as good as the reference's through the same seam. Ties may go either way."""
    x, x_hat, states = (tensor[-CHECKED_TILES:] for tensor in (x, *result))
    values, code = book.values(x.device), book.code
    best = reference.viterbi(x, values, code.K, states[:, 0] >> code.step_bits)
    errors = [(decoded - x).square().sum(1) for decoded in (x_hat, values[best].flatten(1).float())]
    return [(book.decode(book.unpack(book.pack(states), 256)).flatten(1), x_hat, 1e-3), (*errors, 1e-3)]


def setup(device, make_book, tiles, seam=None, scored_tiles=0, beside_reference=False):
    book, x = make_book(), torch.randn(tiles, 256, device=device)
    ours = {"run": partial(book.quantize, x, seam=seam)}
    if scored_tiles:
        ours["figures"] = lambda: distortion(book, torch.randn(scored_tiles, 256, device=device))
    return {
        "ours": ours,
        "check": partial(check, book, x),
        "baselines": {"the PyTorch reference": partial(in_pytorch, book, x)} if beside_reference else {},
        "items": (x.numel(), "weights"),
        "eager": True,
    }


def cases(device, quick):
    @cache
    def book(mode, L, K):
        V, bits = CODES[mode]
        return Codebook(L, K, V, mode, bits).to(device)

    on_gpu = device.type == "cuda"
    codes = [("bytesum", 12), ("lattice", 12), *((mode, 16) for mode in (CODES if on_gpu else ["bytesum"]))]
    for mode, L in codes[:1] if quick else codes:
        many, few = (8, 2) if quick else (8448, 256) if on_gpu else (2048, 64) if L == 12 else (128, 8)
        for name, tiles, options in (
            ("two full passes", many, {"scored_tiles": 2048 if on_gpu else 2 * many}),
            ("seam=64", many, {"seam": 64}),
            ("few tiles", few, {"beside_reference": not on_gpu}),
        ):
            for K in (3,) if quick else (2, 3, 4):
                yield {
                    "name": name,
                    "params": {"code": f"{mode}, L={L}", "tiles": tiles, "bits": K},
                    "setup": partial(setup, device, partial(book, mode, L, K), tiles, **options),
                }
