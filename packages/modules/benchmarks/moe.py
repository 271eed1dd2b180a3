"""A whole MoE layer at gpt-oss-20b's shape, router included, in each format beside bfloat16."""

import copy
from functools import cache, lru_cache, partial

import torch
from qkit_modules import Experts, Gate, MoE

from ._models import random_trellis

DEVICES = ("cuda",)
TOP_K = 4
FORMATS = {
    "MXFP4": ("mxfp4", 4),
    "trellis, 2 bits": ("trellis", 2),
    "trellis, 4 bits": ("trellis", 4),
    "NF4": ("nf4", 4),
}


def layer(device, count, width, form, bits):
    def randn(*shape, dtype=torch.float32):
        return torch.randn(shape, dtype=dtype, device=device)

    options = {"activation": Gate("gpt-oss"), "up_bias": randn(count, 2 * width), "down_bias": randn(count, width)}
    if form == "trellis":
        experts = Experts(*(random_trellis((n, width), bits, device, count) for n in (2 * width, width)), **options)
    else:
        experts = Experts.from_weights(*(randn(count, n, width) / 50 for n in (2 * width, width)), form, **options)
    torch.manual_seed(0)  # the same router for every format
    return MoE(torch.nn.Linear(width, count), experts, TOP_K).to(device, torch.bfloat16)


@torch.no_grad()
def check(moe, decoded, x, got):
    """The last token's result, against float32 products with the decoded weights."""
    experts, (chosen, ids) = moe.experts, moe.router(x)[-1].float().sort(descending=True, stable=True)
    (up, down), want = decoded, 0
    for weight, e in zip(chosen[:TOP_K].softmax(0), ids[:TOP_K].tolist(), strict=True):
        hidden = experts.activation(up[e] @ x[-1].float() + experts.gate_up_proj_bias[e])
        want += weight * (down[e] @ hidden + experts.down_proj_bias[e])
    return got[-1], want, 0.02


def contender(moe, decoded, x):
    busy = moe.router(x).topk(TOP_K).indices.unique().numel() / moe.experts.num_experts
    return {
        "run": torch.no_grad()(lambda each: each(x)),
        "weights": partial(copy.deepcopy, moe),
        "check": partial(check, moe, decoded, x),
        "bytes": busy * sum(tensor.nbytes for tensor in moe.experts.state_dict().values()) + 2 * x.nbytes,
    }


def cases(device, quick):
    count, width = (8, 64) if quick else (32, 2880)

    @torch.no_grad()
    def build(form, bits):
        moe = layer(device, count, width, form, bits)
        return moe, moe.experts.dequantize()

    packed, dense = lru_cache(1)(build), cache(partial(build, None, 16))

    def setup(form, tokens):
        x = torch.randn(tokens, width, dtype=torch.bfloat16, device=device)
        ours = contender(*packed(*form), x)
        return {
            "ours": ours,
            "check": ours["check"],
            "baselines": {"bfloat16": contender(*dense(), x)},
            "flops": tokens * TOP_K * 6 * width**2,
        }

    for title, form in FORMATS.items():
        for tokens, eager in (
            [(16, False)] if quick else [(1, False), (16, False), (256, False), (4096, False), (1, True)]
        ):
            yield {
                "name": "eager" if eager else "in a graph",
                "params": {"format": title, "tokens": tokens},
                "setup": partial(setup, form, tokens),
                "eager": eager,
            }
