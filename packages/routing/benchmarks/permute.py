"""Moving each token's row to its 4 of 32 experts, and summing the rows back."""

from functools import partial

import qkit_routing as qr
import torch

DEVICES = ("cuda",)


def setup(device, step, tokens, width):
    data, gather, scatter = qr.routing(torch.randn(tokens, 32, device=device).bfloat16(), 4)
    x = torch.randn(tokens, width, device=device).bfloat16()
    y = x[gather.src_indx // 4]
    if step == "dispatch":
        ours = {"run": lambda x: qr.dispatch(x, data, gather), "weights": x.clone}
        return {"ours": ours, "check": lambda got: (got, y, 0), "bytes": x.nbytes + y.nbytes}
    return {
        "ours": {"run": lambda y: qr.combine(y, data, scatter), "weights": y.clone},
        "check": lambda got: torch.allclose(got, x, rtol=2e-2, atol=0),  # a token's weights sum to 1
        "bytes": x.nbytes + y.nbytes,
    }


def cases(device, quick):
    tokens, width = (16, 64) if quick else (4096, 2880)
    for step in ("dispatch", "combine"):
        yield {
            "name": f"{tokens} × {width}",
            "params": {"step": step},
            "setup": partial(setup, device, step, tokens, width),
        }
