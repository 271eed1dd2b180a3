"""Our times beside those of bitsandbytes 0.50.2, which must be installed. Exits with 1 if a target is missed.

python speed.py [cpu|cuda] [--threads N] [--only SECTION ...]
"""

import argparse
import copy
import itertools
import statistics
import sys
import time

import bitsandbytes as bnb
import qkit_blockwise as qb
import torch
import torch.nn.functional as F

TIE = 0.98  # "no slower", less the spread between two timings of the same code


class Bench:
    def __init__(self, device):
        self.device, self.gpu, self.missed = device, device == "cuda", []
        self.dtype, self.side = (torch.bfloat16, 8192) if self.gpu else (torch.float32, 4096)

    def randn(self, *shape):
        return torch.randn(shape, device=self.device, dtype=self.dtype)

    def copies(self, value, size):
        """On a GPU, enough copies of a weight that none is still in the L2 cache when its turn comes again."""
        return [copy.deepcopy(value) for _ in range(max(-(-400_000_000 // size), 2) if self.gpu else 1)]

    def race(self, *runs, calls=1):
        """Median µs of each, by the clock. They take turns, so that a change of load or clock rate falls on all."""
        times = [[] for _ in runs]
        for _, (run, taken) in itertools.product(range(8), zip(runs, times, strict=True)):
            start = time.perf_counter()
            for _ in range(calls):
                run()
            if self.gpu:
                torch.cuda.synchronize()
            taken.append((time.perf_counter() - start) * 1e6 / calls)
        return [statistics.median(taken[1:]) for taken in times]

    def race_products(self, *entries):
        """The same for pairs of a function and its weights. On a GPU, by replays of a graph that goes through them."""
        if not self.gpu:
            return self.race(*(lambda run=run, w=weights[0]: run(w) for run, weights in entries))
        graphs = [torch.cuda.CUDAGraph() for _ in entries]
        for graph, (run, weights) in zip(graphs, entries, strict=True):
            run(weights[0])
            with torch.cuda.graph(graph):
                for i in range(12):
                    run(weights[i % len(weights)])
        return [taken / 12 for taken in self.race(*(graph.replay for graph in graphs), calls=10)]

    def report(self, name, ours, theirs, targets, note=""):
        """`targets` are the least speed-ups on a CPU and on a GPU."""
        target = targets[self.gpu]
        if target and theirs / ours < target:
            self.missed.append(name)
        verdict = f"{target:g}×{', missed' if name in self.missed else ''}" if target else ""
        print(
            f"| {name} | {self.show(ours)} | {self.show(theirs)} | {theirs / ours:.2f}× | {verdict} | {note} |",
            flush=True,
        )

    def show(self, us):
        return f"{us:.1f}" if self.gpu else f"{us / 1e3:.2f}"


def check(got, want, tolerance):
    error = (got.float() - want.float()).norm() / want.float().norm()
    assert error <= tolerance, f"relative error {error} exceeds {tolerance}"


def codes(b):
    x, calls = b.randn(2**28 if b.gpu else 2**24), 20 if b.gpu else 1
    for name, suffix, targets in ("8-bit", "blockwise", (6, 3)), ("NF4", "nf4", (15, 5)):
        encode, decode = (
            [getattr(m.functional, f"{verb}_{suffix}") for m in (qb, bnb)] for verb in ("quantize", "dequantize")
        )
        coded = [f(x) for f in encode]
        check(decode[0](*coded[0]), decode[1](*coded[1]).flatten(), 3e-3)
        moved = x.nbytes + coded[0][0].nbytes + coded[0][1].absmax.nbytes
        ours, theirs = b.race(*(lambda f=f: f(x) for f in encode), calls=calls)
        b.report(f"{name} quantize", ours, theirs, targets, f"{moved / ours / 1e3:.0f} GB/s")
        ours, theirs = b.race(*(lambda f=f, c=c: f(*c) for f, c in zip(decode, coded, strict=True)), calls=calls)
        b.report(f"{name} dequantize", ours, theirs, (TIE, TIE), f"{moved / ours / 1e3:.0f} GB/s")


def matmul(b):
    w = b.randn(b.side, b.side)
    cases = {1: (15, 1.6), 4: (0, 0), 16: (2.5, 3), 64: (0, 0), 256: (TIE, TIE), 4096 if b.gpu else 1024: (TIE, TIE)}
    dense = b.copies(w, w.nbytes)
    for nested in (False, True):
        ours, theirs = (
            b.copies(m.functional.quantize_nf4(w, compress_statistics=nested), w.numel() // 2) for m in (qb, bnb)
        )
        for rows in (1, 16) if nested else cases:
            x = b.randn(rows, b.side)
            check(qb.matmul_4bit(x, *ours[0]), F.linear(x, qb.dequantize_4bit(*ours[0])), 1e-2 if b.gpu else 1e-5)
            times = b.race_products(
                (lambda w, x=x: qb.matmul_4bit(x, w[0].t(), w[1]), ours),
                (lambda w, x=x: bnb.matmul_4bit(x, w[0].t(), w[1]), theirs),
                (lambda w, x=x: F.linear(x, w), dense),
            )
            name = f"NF4 matmul, batch {rows}{', nested' * nested}"
            b.report(name, *times[:2], cases[rows], f"`F.linear` {b.show(times[2])}")
            if rows == 1 and times[0] >= times[2]:
                b.missed.append(f"{name}, against F.linear")
    if b.gpu:
        x = b.randn(1, b.side)
        times = b.race(lambda: qb.matmul_4bit(x, *ours[0]), lambda: bnb.matmul_4bit(x, *theirs[0]), calls=100)
        b.report("NF4 matmul, batch 1, nested, eager", *times, (0, 0))


def int8(b):
    w = torch.randint(-127, 128, (b.side, b.side), dtype=torch.int8, device=b.device)
    weights = b.copies(w, w.nbytes)
    for rows in (1, 16, 256, 4096) if b.gpu else (1, 16, 256):
        x = w[:rows].flip(1)
        assert torch.equal(qb.int8_linear_matmul(x, w)[-16:].double(), x[-16:].double() @ w.double().T)
        entries = [(lambda w, m=m, x=x: m.functional.int8_linear_matmul(x, w), weights) for m in (qb, bnb)]
        times = b.race_products(*entries)
        b.report(f"int8 matmul, batch {rows}", *times, (TIE, TIE), f"{2 * rows * w.numel() / times[0] / 1e6:.3g} TOP/s")


def grouped(b):
    """32 experts, of which each token takes 4. Against bfloat16 `torch._grouped_mm`, or on a CPU a loop."""
    side = 2880 if b.gpu else 1024
    w = b.randn(32, side, side)
    packed, state = qb.quantize_nf4(w)
    w, singles = qb.dequantize_4bit(packed, state), [] if b.gpu else [qb.quantize_nf4(expert) for expert in w]
    for tokens in (1, 16, 256, 4096) if b.gpu else (1, 16):
        calls = []
        for shift in range(12 if b.gpu else 1):  # other experts each time, so that they are not in cache
            chosen = torch.rand(tokens, 32).argsort(1)[:, :4] if tokens > 1 else (torch.arange(4) + 4 * shift) % 32
            calls.append(
                torch.stack([counts := chosen.flatten().bincount(minlength=32), counts.cumsum(0)]).int().to(b.device)
            )
        x = b.randn(4 * tokens, side)

        def baseline(rows, x=x):
            if b.gpu:
                return torch._grouped_mm(x, w.mT, rows[1])
            spans = zip(itertools.pairwise([0, *rows[1].tolist()]), singles, strict=True)
            return torch.cat([qb.matmul_4bit(x[begin:end], *expert) for (begin, end), expert in spans if begin < end])

        def ours(rows, x=x):
            return qb.grouped_matmul_4bit(x, packed, state, rows[0])

        check(ours(calls[0]), baseline(calls[0]), 1e-2)
        times = b.race_products((ours, calls), (baseline, calls))
        against = "against `torch._grouped_mm`" if b.gpu else "against a loop of ours"
        b.report(f"grouped NF4, {tokens} tokens", *times, (TIE, 2) if tokens <= 16 else (0, 0), against)


def adamw(b):
    for count, size, targets in [(1, 2**28, (0, 4)), (300, 2**20, (0, 7))] if b.gpu else [(1, 2**24, (10, 0))]:
        values, grads, optimizers = [b.randn(size) for _ in range(count)], [b.randn(size) for _ in range(count)], []
        for make in qb.optim.AdamW8bit, bnb.optim.AdamW8bit, lambda ps, lr: torch.optim.AdamW(ps, lr, fused=True):
            ps = [torch.nn.Parameter(value.clone()) for value in values]
            for p, g in zip(ps, grads, strict=True):
                p.grad = g
            optimizers.append(make(ps, lr=0.1))
            optimizers[-1].step()
        check(*(optimizers[i].param_groups[0]["params"][-1] - values[-1] for i in (0, 2)), 2e-2 if b.gpu else 1e-4)
        times = b.race(*(optimizer.step for optimizer in optimizers), calls=5 if b.gpu else 1)
        b.report(f"AdamW8bit, {count} × {size >> 20}M", *times[:2], targets, f"torch's fused AdamW {b.show(times[2])}")


SECTIONS = {section.__name__: section for section in (codes, matmul, int8, grouped, adamw)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "device", nargs="?", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu"
    )
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=SECTIONS)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    torch.manual_seed(0)
    bench = Bench(options.device)
    print(
        torch.cuda.get_device_name() if bench.gpu else torch.backends.cpu.get_cpu_capability(),
        "torch",
        torch.__version__,
    )
    print(
        f"\n| {'µs' if bench.gpu else 'ms'} | Ours | bitsandbytes | Speed-up | Target | For scale |\n|" + " --- |" * 6
    )
    for name in options.only:
        SECTIONS[name](bench)
    sys.exit(f"missed: {'; '.join(bench.missed)}" if bench.missed else 0)
