"""A whole MoE layer at gpt-oss-20b's shape on a GPU, router included: python moe.py"""

import copy

import torch
from qkit_modules import Experts, Gate, MoE, QuantizedWeight, TrellisFormat
from torch.utils.benchmark import Timer
from triton.testing import do_bench

EXPERTS, WIDTH, TOKENS = 32, 2880, (1, 16, 256, 4096)


def random_trellis(bits, rows):
    """Any bits are a valid matrix, which saves searching for 800 million."""
    form = TrellisFormat.plan((rows, WIDTH), bits, "fast")
    tensors = {
        key: torch.randn(t.shape, dtype=t.dtype)
        if t.is_floating_point()
        else torch.randint(-(2**15), 2**15, t.shape, dtype=t.dtype)
        for key, t in form.stored_stack(EXPERTS).items()
    }
    return QuantizedWeight(form, tensors | {"SV": tensors["SV"] / 50}, 0.0)


def layer(form, bits):
    options = {
        "activation": Gate("gpt-oss"),
        "up_bias": torch.randn(EXPERTS, 2 * WIDTH),
        "down_bias": torch.randn(EXPERTS, WIDTH),
    }
    if form == "trellis":
        experts = Experts(random_trellis(bits, 2 * WIDTH), random_trellis(bits, WIDTH), **options)
    else:
        experts = Experts.from_weights(
            *(torch.randn(EXPERTS, n, WIDTH) / 50 for n in (2 * WIDTH, WIDTH)), form, **options
        )
    torch.manual_seed(0)  # the same router for every format
    return MoE(torch.nn.Linear(WIDTH, EXPERTS), experts, 4).bfloat16()


def check(moe, x):
    (up, down), (chosen, ids), experts = (
        moe.experts.dequantize(),
        moe.router(x).float().sort(descending=True, stable=True),
        moe.experts,
    )
    want = sum(
        weight
        * (
            down[e] @ experts.activation(up[e] @ x[0].float() + experts.gate_up_proj_bias[e])
            + experts.down_proj_bias[e]
        )
        for weight, e in zip(chosen[0, :4].softmax(0), ids[0, :4].tolist(), strict=True)
    )
    assert (moe(x)[0] - want).norm() < 0.02 * want.norm()


def graph_us(layers, x):
    """Median µs a layer, over replays of a graph that runs each copy in turn."""
    layers[0](x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for each in layers:
            each(x)
    return do_bench(graph.replay, warmup=5, rep=20, return_mode="median") * 1e3 / len(layers)


if __name__ == "__main__":
    torch.set_default_device("cuda")
    torch.set_grad_enabled(False)
    inputs = [
        torch.randn(tokens, WIDTH, generator=torch.Generator("cuda").manual_seed(0)).bfloat16() for tokens in TOKENS
    ]
    print(f"{torch.cuda.get_device_name()}\n\n| µs | {' | '.join(map(str, TOKENS))} | 1, eager |\n|" + " --- |" * 6)
    for form, bits in (("mxfp4", 4), (None, 16), ("trellis", 2), ("trellis", 4), ("nf4", 4)):
        moe = layer(form, bits)
        check(moe, inputs[0])
        layers = [copy.deepcopy(moe) for _ in range(8)]  # so that the L2 cache holds none when its turn comes
        times = [graph_us(layers, x) for x in inputs]
        torch.set_default_device(None)  # its hook would slow every call
        times.append(
            Timer("moe(x)", globals={"moe": moe, "x": inputs[0]}).blocked_autorange(min_run_time=0.1).median * 1e6
        )
        torch.set_default_device("cuda")
        print(f"| {form or 'dense'}, {bits} bits | {' | '.join(f'{time:.0f}' for time in times)} |", flush=True)
