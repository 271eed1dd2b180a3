"""Both projections of gpt-oss-20b's experts in a CUDA graph, beside bfloat16, in µs: python grouped.py [TOKENS...]"""

import sys

import torch
from qkit_codebooks import Codebook, MatrixSpec, grouped_trellis_linear, reference
from timing import check, graph_us, row, table

EXPERTS, TOP_K, WIDTH = 32, 4, 2880
SHAPES = (2 * WIDTH, WIDTH), (WIDTH, WIDTH)
COPIES = 8  # one token reads 25 MB of a 2-bit stack, so it takes several stacks to overflow the L2 cache


def inputs(tokens):
    """x, the rows between the two projections, the counts and the gather, for experts drawn at random."""
    torch.manual_seed(tokens)
    chosen = torch.rand(tokens, EXPERTS).topk(TOP_K).indices.flatten()
    x, hidden = (torch.randn(rows, WIDTH, dtype=torch.bfloat16) for rows in (tokens, tokens * TOP_K))
    return x, hidden, chosen.bincount(minlength=EXPERTS).int(), chosen.argsort(stable=True).int()


def dense_us(x, hidden, counts, gather):
    rows, ends = x[gather // TOP_K], counts.cumsum(0).int()
    stacks = [[torch.randn(EXPERTS, *shape, dtype=torch.bfloat16).mT for shape in SHAPES] for _ in range(2)]
    return graph_us(lambda w: (torch._grouped_mm(rows, w[0], ends), torch._grouped_mm(hidden, w[1], ends)), stacks * 2)


def trellis_us(K, x, hidden, counts, gather):
    book = Codebook(12, K, 2, "lattice", 9).cuda()
    up, down = (MatrixSpec(book.code, *shape) for shape in SHAPES)

    def stack(spec):
        trellis = torch.randint(-(2**15), 2**15, (EXPERTS, *spec.trellis_shape), dtype=torch.int16)
        SU, SV, bias = (torch.randn(EXPERTS, size) for size in (WIDTH, spec.out_features, spec.out_features))
        return trellis, book.tlut, SU, SV / 64, bias, counts, spec

    def both(stacks, linear=grouped_trellis_linear):
        return linear(x, *stacks[0], gather=gather, top_k=TOP_K), linear(hidden, *stacks[1])

    stacks = [(stack(up), stack(down)) for _ in range(COPIES if len(x) < 256 else 4)]
    for got, want in zip(both(stacks[0]), both(stacks[0], reference.grouped_trellis_linear), strict=True):
        check(got, want, 4e-3)
    return graph_us(both, stacks)


if __name__ == "__main__":
    torch.set_default_device("cuda")
    print(torch.cuda.get_device_name())
    table("tokens", "busy experts", "torch._grouped_mm", "2 / 4 bits", "TB/s", "TFLOPS")
    for tokens in map(int, sys.argv[1:] or (1, 16, 64, 256, 1024, 4096)):
        case = inputs(tokens)
        busy, times = int(case[2].count_nonzero()), {K: trellis_us(K, *case) for K in (2, 4)}
        row(
            tokens,
            busy,
            f"{dense_us(*case):.0f}",
            " / ".join(f"{t:.1f}" for t in times.values()),
            " / ".join(f"{busy * 3 * WIDTH**2 * K / 8e6 / t:.2f}" for K, t in times.items()),
            " / ".join(f"{tokens * TOP_K * 6 * WIDTH**2 / 1e6 / t:.0f}" for t in times.values()),
        )
