"""Distortion and speed of the tail-biting search on unit Gaussians, in tiles of 256: python search.py [cpu|cuda]"""

import sys

import torch
from qkit_codebooks import Codebook, reference
from timing import row, table, wall_seconds

CODES = {"lattice": (2, 9), "quantlut_sym": (2, 9), "3inst": (1, 0)}
device = torch.device(sys.argv[1] if len(sys.argv) > 1 else "cuda" if torch.cuda.is_available() else "cpu")
torch.manual_seed(0)


def book_for(mode, L, K):
    V, bits = CODES[mode]
    return Codebook(L, K, V, mode, bits).to(device)


def distortion(book, x):
    """At the best of five input scales."""
    rms = book.values(device).float().square().mean().sqrt()
    gains = rms * torch.tensor([0.8, 0.85, 0.9, 0.95, 1.0], device=device)
    return min((book.quantize(x * gain)[0] / gain - x).square().mean().item() for gain in gains)


def speed(run, tiles, repeats=3):
    x = torch.randn(tiles, 256, device=device)
    return x.numel() / wall_seconds(lambda: run(x), repeats) / 1e6


def in_pytorch(book, x):
    values, K, V = book.values(device), book.code.K, book.code.V
    overlap = reference.viterbi(x.roll(128, 1), values, K)[:, 128 // V] >> (K * V)
    return reference.viterbi(x, values, K, overlap)


def cells(measure, form):
    return " / ".join(format(measure(K), form) for K in (2, 3, 4))


def report(mode, L):
    books = {K: book_for(mode, L, K) for K in (2, 3, 4)}
    many, few = (8448, 256) if device.type == "cuda" else (2048, 64) if L == 12 else (128, 8)
    x = torch.randn(2048 if device.type == "cuda" else 2 * many, 256, device=device)
    last = (lambda K: books[K].quantize) if device.type == "cuda" else (lambda K: lambda x: in_pytorch(books[K], x))
    row(
        f"{mode}, L={L}",
        cells(lambda K: distortion(books[K], x), ".5f"),
        cells(lambda K: speed(books[K].quantize, many), ".3g"),
        cells(lambda K: speed(lambda x: books[K].quantize(x, seam=64), many), ".3g"),
        cells(lambda K: speed(last(K), few), ".3g"),
    )


print(torch.cuda.get_device_name() if device.type == "cuda" else f"CPU, {torch.get_num_threads()} threads")
table(
    "K = 2 / 3 / 4",
    "MSE",
    "M weights/s",
    "with seam=64",
    "on 256 tiles" if device.type == "cuda" else "PyTorch reference",
)
report("lattice", 12)
for mode in CODES if device.type == "cuda" else ["lattice"]:
    report(mode, 16)
