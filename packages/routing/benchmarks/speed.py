"""Routing on a GPU, beside triton_kernels 3.5.1 if it can be imported: python speed.py

That release is the folder vllm/third_party/triton_kernels in the wheel of vllm 0.35.0; PyPI's is another project.
"""

import importlib
import importlib.util

import qkit_routing as qr
import torch
from torch.utils.benchmark import Timer
from triton.testing import do_bench, do_bench_cudagraph

peer = importlib.import_module("triton_kernels.routing") if importlib.util.find_spec("triton_kernels") else None
torch.manual_seed(0)


def graph_us(run):
    return do_bench_cudagraph(run, rep=3, return_mode="median") * 1e3


def eager_us(run):
    return Timer("run()", globals={"run": run}).blocked_autorange(min_run_time=0.1).median * 1e6


def checked_logits(tokens, experts, k):
    logits = torch.randn(tokens, experts, device="cuda").bfloat16()
    (data, gather, _), (want, want_gather, _) = qr.routing(logits, k), qr.routing_torch(logits, k)
    assert torch.equal(gather.src_indx, want_gather.src_indx)
    assert torch.equal(data.expt_data.block_pid_map[32], want.expt_data.block_pid_map[32])
    torch.testing.assert_close(data.gate_scal, want.gate_scal)
    return logits


def compare(title, timer, sizes):
    print(f"\n| {title} | {' | '.join(map(str, sizes))} |\n|" + " --- |" * (len(sizes) + 1))
    for experts, k in ((32, 4), (128, 4), (256, 8)):
        cells = []
        for tokens in sizes:
            logits = checked_logits(tokens, experts, k)
            times = [timer(lambda m=m, x=logits, k=k: m.routing(x, k)) for m in (qr, peer) if m]
            cells.append(" / ".join(f"{t:.1f}" for t in times))
        print(f"| {experts} experts, k={k} | {' | '.join(cells)} |", flush=True)


def growth():
    print("\n| tokens, 128 experts, k=4 | µs | peak MB |\n| --- | --- | --- |")
    for tokens in (125_000, 250_000, 500_000, 1_000_000):
        logits = checked_logits(tokens, 128, 4)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        qr.routing(logits, 4)
        peak = torch.cuda.max_memory_allocated() - before
        print(f"| {tokens:,} | {graph_us(lambda x=logits: qr.routing(x, 4)):.0f} | {peak / 1e6:.0f} |", flush=True)


def bandwidth():
    """Eight sets of inputs, so that none is still in the L2 cache when its turn comes again."""
    data, gather, scatter = qr.routing(checked_logits(4096, 32, 4), 4)
    xs = [torch.randn(4096, 2880, device="cuda").bfloat16() for _ in range(8)]
    ys, big = [qr.dispatch(x, data, gather) for x in xs], torch.randn(2**27, device="cuda")
    assert torch.equal(ys[0], xs[0][gather.src_indx // 4])
    torch.testing.assert_close(qr.combine(ys[0], data, scatter), xs[0], rtol=2e-2, atol=0)  # the weights sum to 1
    copy = 2 * big.nbytes / (do_bench(big.clone, return_mode="median") * 1e3)
    print(f"\n| 4096 × 2880, k=4 | µs | share of a copy's {copy / 1e6:.2f} TB/s |\n| --- | --- | --- |")
    for name, run in (
        ("dispatch", lambda: [qr.dispatch(x, data, gather) for x in xs]),
        ("combine", lambda: [qr.combine(y, data, scatter) for y in ys]),
    ):
        time = graph_us(run) / len(xs)
        print(f"| {name} | {time:.1f} | {(xs[0].nbytes + ys[0].nbytes) / time / copy:.0%} |", flush=True)


if __name__ == "__main__":
    print(torch.cuda.get_device_name(), "; cells are ours / triton_kernels" if peer else "; no triton_kernels", sep="")
    compare("µs in a CUDA graph", graph_us, (1, 16, 256, 4096, 65536))
    compare("µs eager", eager_us, (1, 256, 4096))
    growth()
    bandwidth()
