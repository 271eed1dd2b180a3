"""qkit-layouts on a GPU, beside triton_kernels 3.5.1 if it can be imported: python speed.py [conversions dense experts]

tests/peer.py says where to find that release.
"""

import importlib
import importlib.util
import sys
from pathlib import Path
from unittest import mock

import qkit_layouts as ql
import torch
from torch.utils.benchmark import Timer
from triton.testing import do_bench

sys.path.append(str(Path(__file__).parents[1] / "tests"))
peer = importlib.import_module("peer") if importlib.util.find_spec("triton_kernels") else None
torch.manual_seed(0)


def graph_us(run, operands=(None,)):
    """Median µs per call, over replays of a CUDA graph that calls `run` on each operand in turn."""
    run(operands[0])
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for operand in operands:
            run(operand)
    return do_bench(graph.replay, warmup=5, rep=30, return_mode="median") * 1e3 / len(operands)


def check(got, want):
    error = (got.float().view_as(want) - want.float()).norm() / want.float().norm()
    assert error < 1e-2, f"relative error {error}"


def row(*cells, heading=False):
    line = "| " + " | ".join(f"{c:.1f}" if isinstance(c, float) else str(c) for c in cells) + " |"
    print(f"\n{line}\n|" + " --- |" * len(cells) if heading else line, flush=True)


def random_codes(*shape):
    return ql.quantize_mx(torch.randn(shape, device="cuda", dtype=torch.bfloat16) * 0.02)


def conversions():
    x = torch.randn(32, 5760, 2880, device="cuda", dtype=torch.bfloat16)
    data, scales = ql.quantize_mx(x)
    copy_us = graph_us(lambda _: data.clone(), [None] * 4)
    row(f"µs; a copy of 265 MB takes {copy_us:.0f}", "µs", "share of its bandwidth", heading=True)

    def report(name, run, *inputs):
        outputs = run(*inputs)
        moved = sum(t.nbytes for t in (*inputs, *(outputs if isinstance(outputs, tuple) else [outputs])))
        time = graph_us(lambda _: run(*inputs), [None] * 4)
        row(name, time, f"{moved / time / (2 * data.nbytes / copy_us):.0%}")
        return outputs

    for name, layout, plain in (
        ("codes", ql.HopperMXValueLayout(data.mT.shape, 1), data.mT),
        ("codes, mma version 2", ql.HopperMXValueLayout(data.shape, 2, 2), data),
        ("codes stored along N", ql.HopperMXValueLayout(data.mT.shape, 1), data.mT.contiguous()),
        ("scales", ql.HopperMXScaleLayout(scales.shape, 2), scales),
    ):
        swizzled = report(f"swizzle {name}", layout.swizzle_data, plain)
        assert torch.equal(report(f"unswizzle {name}", layout.unswizzle_data, swizzled), plain)
    for elem, axis, mode in (("e2m1", 2, "up"), ("e4m3", 2, "up"), ("e2m1", 1, "up"), ("e2m1", 2, "mse")):
        name, options = f"{elem}, axis {axis}, {mode}", {"axis": axis, "elem": elem}
        coded = report(f"quantize {name}", lambda t, o=options, m=mode: ql.quantize_mx(t, scale_mode=m, **o), x)
        values = report(f"dequantize {name}", lambda *t, o=options: ql.dequantize_mx(*t, dtype=x.dtype, **o), *coded)
        assert (values[-1] - x[-1]).float().square().mean() < 0.014


def peer_us(run, codes, want):
    """At the better of 4 and 8 warps. `codes` is a list of operands, each a list of plain weights."""
    times = []
    for warps in (4, 8) if peer else ():
        operands = [[peer.weight_for_peer(*plain, warps) for plain in operand] for operand in codes]
        check(run(operands[0]), want)
        times.append(graph_us(run, operands))
    return min(times, default="-")


def dense(sizes=(1, 16, 64, 256, 4096)):
    codes = [random_codes(1, 8192, 8192) for _ in range(12)]  # far more than the L2 cache holds
    weights = [ql.MXFP4Weight.pack(data[0], scales[0]) for data, scales in codes]
    plain = [weight.dequantize(torch.bfloat16) for weight in weights]
    row(
        "µs, dense 8192², rows",
        "ours",
        "triton_kernels",
        "bf16 torch.mm",
        "ours, float16",
        "ours, Triton",
        heading=True,
    )
    for rows in sizes:
        x = torch.randn(rows, 8192, device="cuda", dtype=torch.bfloat16)
        half, want = x.half(), x @ plain[0].T
        with mock.patch("qkit_layouts._gpu.cuda_matmul.processors", return_value=0):  # as on other GPUs
            check(ql.mxfp4_matmul(x, weights[0]), want)
            portable = graph_us(lambda w, x=x: ql.mxfp4_matmul(x, w), weights)
        check(ql.mxfp4_matmul(x, weights[0]), want)
        check(ql.mxfp4_matmul(half, weights[0]), want)
        row(
            rows,
            graph_us(lambda w, x=x: ql.mxfp4_matmul(x, w), weights),
            peer_us(lambda w, x=x: peer.matmul(x, w[0]), [[c] for c in codes], want),
            graph_us(lambda w, x=x: x @ w.T, plain),
            graph_us(lambda w, x=half: ql.mxfp4_matmul(x, w), weights),
            portable,
        )


def expert_layer(tokens, biases):
    """gpt-oss-20b's two matmuls for one random routing, as functions of their weights: ours, and the peer's."""
    x, logits = (torch.randn(tokens, size, device="cuda") for size in (2880, 32))
    x, (chosen, ids) = x.bfloat16(), logits.topk(4)
    gates, counts = ids.flatten().argsort(stable=True).int(), ids.flatten().bincount(minlength=32).int()
    gate_weights = chosen.softmax(1).flatten()[gates]
    data, gather, _ = importlib.import_module("triton_kernels.routing").routing(logits, 4) if peer else [None] * 3

    def ours(weights):
        h = ql.grouped_mxfp4_matmul(x, weights[0], counts, gather=gates, top_k=4, bias=biases[0], activation="gpt-oss")
        return ql.grouped_mxfp4_matmul(h, weights[1], counts, bias=biases[1], gate_weights=gate_weights)

    def theirs(weights):
        h = peer.matmul(x, weights[0], biases[0], data, gather_indx=gather, fused_activation=peer.GPT_OSS)
        return peer.matmul(h, weights[1], biases[1], data, gammas=data.gate_scal)

    return ours, theirs, int(counts.count_nonzero())


def experts(sizes=(1, 16, 256, 4096)):
    codes = [[random_codes(32, n, 2880) for n in (5760, 2880)] for _ in range(8)]
    weights = [[ql.MXFP4Weight.pack(*plain) for plain in pair] for pair in codes]
    biases = [torch.randn(32, n, device="cuda") for n in (5760, 2880)]
    row("µs, both expert matmuls, tokens", "busy", "ours", "triton_kernels", "TB/s", "TFLOP/s", "eager", heading=True)
    for tokens in sizes:
        ours, theirs, busy = expert_layer(tokens, biases)
        time, each = graph_us(ours, weights), 3 * 2880 * 2880
        rates = busy * each * 17 / 32 / time / 1e6, 8 * tokens * each / time / 1e6
        eager = Timer("ours(w)", globals={"ours": ours, "w": weights[0]}).blocked_autorange(min_run_time=0.1).median
        row(tokens, busy, time, peer_us(theirs, codes, ours(weights[0])), f"{rates[0]:.2f}", rates[1], eager * 1e6)


if __name__ == "__main__":
    print(torch.cuda.get_device_name())
    for part in sys.argv[1:] or ("conversions", "dense", "experts"):
        {"conversions": conversions, "dense": dense, "experts": experts}[part]()
