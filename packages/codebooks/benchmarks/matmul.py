"""The product and the whole layer beside a dense F.linear, in µs: python matmul.py [cpu|cuda]"""

import sys

import torch
import torch.nn.functional as F
from qkit_codebooks import Codebook, MatrixSpec, reference, trellis_linear, trellis_matmul
from timing import check, copies, graph_us, row, table, wall_seconds

device = torch.device(sys.argv[1] if len(sys.argv) > 1 else "cuda" if torch.cuda.is_available() else "cpu")
dtype = torch.float16 if device.type == "cuda" else torch.float32
torch.manual_seed(0)


def microseconds(run, weight, batch, eager):
    if device.type == "cuda" and not eager:
        # A long run of large products lowers the clock, so there each side makes the same number of calls.
        return graph_us(run, copies(weight) if batch < 1024 else [weight.clone() for _ in range(4)])
    return wall_seconds(lambda: run(weight), 9, 100 if eager else 3) * 1e6


def measure(shape, batch, whole_layer, mode="lattice", L=16, eager=False):
    """The time of a dense layer, then of 2, 3 and 4 bits."""
    x = torch.randn(batch, shape[1], device=device, dtype=dtype)
    scales = (torch.randn(shape[1], device=device), torch.randn(shape[0], device=device) / 64, None) * whole_layer
    run, exact = (
        (trellis_linear, reference.trellis_linear) if whole_layer else (trellis_matmul, reference.trellis_matmul)
    )
    times = [microseconds(lambda w: F.linear(x, w), torch.randn(shape, device=device, dtype=dtype), batch, eager)]
    for K in (2, 3, 4):
        book = Codebook(L, K, 2, mode, 9).to(device)
        spec = MatrixSpec(book.code, *shape)
        trellis = torch.randint(-(2**15), 2**15, spec.trellis_shape, dtype=torch.int16, device=device)
        rest = book.tlut, *scales, spec
        check(run(x, trellis, *rest), exact(x.float(), trellis, *rest), 1e-3 if device.type == "cuda" else 1e-5)
        times.append(microseconds(lambda w, rest=rest: run(x, w, *rest), trellis, batch, eager))
    return times


def cell(times):
    return " / ".join(f"{t:.1f}" if t < 100 else f"{t:.0f}" for t in times)


def layers(*cases):
    table("whole layer", "batch", str(dtype).removeprefix("torch."), "2 / 3 / 4 bits")
    for shape, batch, *eager in cases:
        dense, *ours = measure(shape, batch, True, eager=bool(eager))
        row(f"{shape[0]} × {shape[1]}", ", ".join([str(batch), *eager]), cell([dense]), cell(ours))


if device.type == "cpu":
    print(f"CPU, {torch.get_num_threads()} threads")
    layers(*(((4096, 4096), batch) for batch in (1, 8, 256)), ((1536, 576), 1))
else:
    print(torch.cuda.get_device_name())
    table("product", "batch", "float16", "lattice", "lattice, L=12", "HYB", "TB/s, lattice")
    for shape in ((2880, 2880), (4096, 4096), (11008, 4096), (8192, 8192), (28672, 8192)):
        for batch in (1, 8):
            codes = ("lattice", 16), ("lattice", 12), ("quantlut_sym", 16)
            times = [measure(shape, batch, False, *code) for code in codes]
            rates = [shape[0] * shape[1] * K / 8e6 / t for K, t in zip((2, 3, 4), times[0][1:], strict=True)]
            row(f"{shape[0]} × {shape[1]}", batch, cell(times[0][:1]), *(cell(t[1:]) for t in times), cell(rates))
    square = 8192, 8192
    others = ((shape, batch) for shape in ((4096, 4096), (11008, 4096)) for batch in (1, 4096))
    layers(*((square, batch) for batch in (1, 16, 64, 256, 4096)), (square, 1, "eager"), *others)
