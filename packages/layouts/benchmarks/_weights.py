"""Random MXFP4 weights, for us and for triton_kernels."""

from functools import partial

import qkit_layouts as ql
import torch


def random_codes(device, *shape):
    return ql.quantize_mx(torch.randn(shape, device=device, dtype=torch.bfloat16) * 0.02)


def triton_kernels(device, make_run, codes, want):
    """The peers of a case: its scales swizzled for 4 warps and for 8, of which either may be faster.

    `make_run` takes the module `_peer`, and returns a function of a list of weights, one for each of `codes`.
    """

    def contender(warps, _):
        from . import _peer

        return {
            "run": make_run(_peer),
            "weights": lambda: [_peer.weight_for_peer(*plain, warps) for plain in codes],
            "check": lambda got: (got.reshape(want.shape), want, 1e-2),
        }

    on_hopper = device.type == "cuda" and torch.cuda.get_device_capability(device) == (9, 0)  # as its layout needs
    return {f"triton_kernels, {warps} warps": partial(contender, warps) for warps in (4, 8) if on_hopper}
