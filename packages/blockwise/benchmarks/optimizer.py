"""A step of AdamW8bit, beside that of bitsandbytes and torch's fused AdamW."""

from functools import partial

import qkit_blockwise as qb
import torch

from ._inputs import randn


def setup(device, count, size):
    values, grads = ([randn(device, size) for _ in range(count)] for _ in range(2))
    fused = partial(torch.optim.AdamW, fused=True)

    def stepper(make):
        parameters = [torch.nn.Parameter(value.clone()) for value in values]
        for parameter, grad in zip(parameters, grads, strict=True):
            parameter.grad = grad
        optimizer = make(parameters, lr=0.1)

        def step():
            optimizer.step()
            return parameters[-1].detach()

        return step

    def check(got):
        """The first step, which no rounded state has entered yet."""
        return got - values[-1], stepper(fused)() - values[-1], 2e-2 if device.type == "cuda" else 1e-4

    dense_bytes = count * values[0].nbytes
    return {
        "ours": stepper(qb.optim.AdamW8bit),
        "check": check,
        "peers": {"bitsandbytes": lambda bnb: stepper(bnb.optim.AdamW8bit)},
        "baselines": {"torch's fused AdamW": {"run": stepper(fused), "bytes": 7 * dense_bytes}},
        "bytes": 3 * dense_bytes + 4 * count * size,  # all but the gradient is read and written
        "items": (count * size, "parameters"),
        "eager": True,
    }


def cases(device, quick):
    sizes = [(2, 2**14)] if quick else [(1, 2**28), (300, 2**20)] if device.type == "cuda" else [(1, 2**24)]
    for count, size in sizes:
        params = {"tensors": f"{count} of {size:,}"}
        yield {"name": "AdamW8bit", "params": params, "setup": partial(setup, device, count, size)}
