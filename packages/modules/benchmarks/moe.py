"""A whole MoE layer at gpt-oss-20b's shape on a GPU, router included: python moe.py"""

import copy

import torch
from qkit_modules import Experts, Gate, MoE, QuantizedWeight, TrellisFormat
from torch.utils.benchmark import Timer
from triton.testing import do_bench

DEVICE, EXPERTS, WIDTH, TOKENS = "cuda", 32, 2880, (1, 16, 256, 4096)


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype, device=DEVICE)


def random_trellis(bits, rows):
    """Any bits are a valid matrix, which saves searching for 800 million."""
    form = TrellisFormat.plan((rows, WIDTH), bits, "fast")
    shapes = form.stored_stack(EXPERTS)
    codes = torch.randint(-(2**15), 2**15, shapes.pop("weight").shape, dtype=torch.int16, device=DEVICE)
    tensors = {key: randn(*t.shape, dtype=t.dtype) for key, t in shapes.items()}
    return QuantizedWeight(form, tensors | {"weight": codes, "SV": tensors["SV"] / 50}, 0.0)


def layer(form, bits):
    options = {"activation": Gate("gpt-oss"), "up_bias": randn(EXPERTS, 2 * WIDTH), "down_bias": randn(EXPERTS, WIDTH)}
    if form == "trellis":
        experts = Experts(random_trellis(bits, 2 * WIDTH), random_trellis(bits, WIDTH), **options)
    else:
        experts = Experts.from_weights(*(randn(EXPERTS, n, WIDTH) / 50 for n in (2 * WIDTH, WIDTH)), form, **options)
    torch.manual_seed(0)  # the same router for every format
    return MoE(torch.nn.Linear(WIDTH, EXPERTS), experts, 4).to(DEVICE, torch.bfloat16)


def check(moe, x):
    """The last token's result, against float32 products with the decoded weights."""
    experts, (chosen, ids) = moe.experts, moe.router(x)[-1].float().sort(descending=True, stable=True)
    (up, down), want = experts.dequantize(), 0
    for weight, e in zip(chosen[:4].softmax(0), ids[:4].tolist(), strict=True):
        hidden = experts.activation(up[e] @ x[-1].float() + experts.gate_up_proj_bias[e])
        want += weight * (down[e] @ hidden + experts.down_proj_bias[e])
    assert (error := (moe(x)[-1] - want).norm() / want.norm()) < 0.02, f"relative error {error} at {len(x)} tokens"


def graph_us(layers, x):
    """Median µs a layer, over replays of a graph that runs each copy in turn."""
    layers[0](x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for each in layers:
            each(x)
    return do_bench(graph.replay, warmup=5, rep=20, return_mode="median") * 1e3 / len(layers)


def measure(form, bits):
    torch.manual_seed(0)
    inputs, moe = [randn(tokens, WIDTH, dtype=torch.bfloat16) for tokens in TOKENS], layer(form, bits)
    for x in inputs:
        check(moe, x)
    layers = [copy.deepcopy(moe) for _ in range(8)]  # so that the L2 cache holds none when its turn comes
    times = [graph_us(layers, x) for x in inputs]
    eager = Timer("moe(x)", globals={"moe": moe, "x": inputs[0]}).blocked_autorange(min_run_time=0.1).median * 1e6
    print(f"| {form or 'dense'}, {bits} bits | {' | '.join(f'{t:.1f}' for t in (*times, eager))} |", flush=True)


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    print(f"{torch.cuda.get_device_name()}\n\n| µs | {' | '.join(map(str, TOKENS))} | 1, eager |\n|" + " --- |" * 6)
    for case in (("mxfp4", 4), (None, 16), ("trellis", 2), ("trellis", 4), ("nf4", 4)):
        measure(*case)
