"""Quantizing to MX formats and swizzling for Hopper, there and back, on gpt-oss-20b's first expert stack."""

from functools import cache, partial

import qkit_layouts as ql
import torch
from qkit_layouts import reference

DEVICES = ("cuda",)
CHECKED_ROWS = 64


def swizzle(source, what, back):
    _, data, scales = source()
    if what == "scales":
        layout, plain = ql.HopperMXScaleLayout(scales.shape, 2), scales
        want = reference.swizzle_scales(scales[-1:], layout.num_warps)
    elif what == "codes, mma version 2":
        layout, plain = ql.HopperMXValueLayout(data.shape, 2, 2), data
        want = reference.swizzle_values(data[-1:], 2)
    else:
        layout, plain = ql.HopperMXValueLayout(data.mT.shape, 1), data.mT if what == "codes" else data.mT.contiguous()
        want = reference.swizzle_values(data[-1:], 3).mT
    swizzled = layout.swizzle_data(plain)
    run, given = (layout.unswizzle_data, swizzled) if back else (layout.swizzle_data, plain)
    return {
        "ours": {"run": run, "weights": given.clone},
        "check": lambda got: (got, plain, 0) if back else (got[-1:], want, 0),
        "bytes": plain.nbytes + swizzled.nbytes,
    }


def quantize(source, elem, axis, mode, back):
    x = source()[0]
    encode = partial(ql.quantize_mx, scale_mode=mode, axis=axis, elem=elem)
    decode = partial(ql.dequantize_mx, dtype=x.dtype, axis=axis, elem=elem)
    coded, tail = encode(x), x[-1, -CHECKED_ROWS:].cpu()
    exact = reference.quantize(tail[None] if axis == 1 else tail[..., None], elem, mode, "even")
    want = reference.dequantize(*exact, elem, x.dtype).view_as(tail)

    def check(values):
        got = values[-1, -CHECKED_ROWS:].cpu()
        if mode == "mse":  # two scales may tie
            return (got.float() - tail).norm(), (want.float() - tail).norm(), 1e-4
        return got, want, 0

    return {
        "ours": partial(decode, *coded) if back else partial(encode, x),  # far larger than the L2 cache
        "check": check if back else lambda got: check(decode(*got)),
        "bytes": sum(tensor.nbytes for tensor in (x, *coded)),
    }


def cases(device, quick):
    @cache
    def source():
        x = torch.randn((2, 128, 128) if quick else (32, 5760, 2880), device=device, dtype=torch.bfloat16)
        return x, *ql.quantize_mx(x)

    for back in (False, True):
        for what in ("codes", "codes, mma version 2", "codes stored along N", "scales"):
            setup = partial(swizzle, source, what, back)
            yield {"name": "unswizzle" if back else "swizzle", "params": {"data": what}, "setup": setup}
    formats = {
        "MXFP4": ("e2m1", 2, "up"),
        "MXFP4, axis 1": ("e2m1", 1, "up"),
        "MXFP8": ("e4m3", 2, "up"),
        "MXFP4, mse": ("e2m1", 2, "mse"),
    }
    for back in (False, True):
        for what in list(formats)[: 3 if back else 4]:
            setup = partial(quantize, source, *formats[what], back)
            yield {"name": "dequantize" if back else "quantize", "params": {"data": what}, "setup": setup}
