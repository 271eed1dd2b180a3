"""Both products of gpt-oss-20b's experts as trellis layers, beside bfloat16."""

from functools import partial

import torch
from qkit_codebooks import Codebook, MatrixSpec, grouped_trellis_linear, reference

DEVICES = ("cuda",)
TOP_K = 4


def setup(device, experts, width, tokens, K):
    def randn(*shape, dtype=torch.float32):
        return torch.randn(shape, dtype=dtype, device=device)

    chosen = torch.rand(tokens, experts, device=device).topk(TOP_K).indices.flatten()
    x, hidden = (randn(rows, width, dtype=torch.bfloat16) for rows in (tokens, tokens * TOP_K))
    counts, gather = chosen.bincount(minlength=experts).int(), chosen.argsort(stable=True).int()
    rows, ends = x[gather // TOP_K], counts.cumsum(0).int()
    book, shapes = Codebook(12, K, 2, "bytesum", 0).to(device), ((2 * width, width), (width, width))

    def stack(spec):
        trellis = torch.randint(-(2**15), 2**15, (experts, *spec.trellis_shape), dtype=torch.int16, device=device)
        SU, SV, bias = (randn(experts, size) for size in (width, spec.out_features, spec.out_features))
        return trellis, book.tlut, SU, SV / 64, bias, counts, spec

    def both(stacks, linear=grouped_trellis_linear):
        return linear(x, *stacks[0], gather=gather, top_k=TOP_K), linear(hidden, *stacks[1])

    def check(results):
        exact = both(stacks, reference.grouped_trellis_linear)
        return [(got, want, 4e-3) for got, want in zip(results, exact, strict=True)]

    stacks = [stack(MatrixSpec(book.code, *shape, "blocks")) for shape in shapes]
    read, activations = int(counts.count_nonzero()) * 3 * width**2, x.nbytes + 4 * hidden.nbytes
    dense = {
        "run": lambda w: (torch._grouped_mm(rows, w[0], ends), torch._grouped_mm(hidden, w[1], ends)),
        "weights": lambda: [randn(experts, *shape, dtype=torch.bfloat16).mT for shape in shapes],
        "bytes": 2 * read + activations,
    }
    return {
        "ours": {"run": both, "weights": lambda: [(trellis.clone(), *rest) for trellis, *rest in stacks]},
        "check": check,
        "baselines": {"torch._grouped_mm": dense},
        "bytes": read * K // 8 + activations,
        "flops": tokens * TOP_K * 6 * width**2,
    }


def cases(device, quick):
    experts, width = (8, 64) if quick else (32, 2880)
    for tokens in (1, 16) if quick else (1, 16, 64, 256, 1024, 4096):
        for K in (2,) if quick else (2, 4):
            yield {
                "name": f"{experts} experts of width {width}",
                "params": {"bits": K, "tokens": tokens},
                "setup": partial(setup, device, experts, width, tokens, K),
            }
