"""Quantizing to 8-bit and NF4 codes and back, beside bitsandbytes."""

from functools import partial

import qkit_blockwise as qb
from qkit_blockwise import reference

from ._inputs import randn

CHECKED_VALUES = 2**20


def setup(device, size, suffix, back):
    x = randn(device, size)
    codes, state = getattr(qb, f"quantize_{suffix}")(x)
    tail, table = x[-CHECKED_VALUES:].cpu(), state.code.cpu()
    want_codes, scales = reference.encode(tail, table, state.blocksize)
    want = reference.decode(
        reference.Coded(want_codes, table, scales, None, None, None, tail.shape, state.blocksize), x.dtype
    )

    def contender(library):
        encode, decode = (getattr(library.functional, f"{verb}_{suffix}") for verb in ("quantize", "dequantize"))
        return {
            "run": partial(decode, *encode(x)) if back else partial(encode, x),
            "check": lambda got: ((got if back else decode(*got)).flatten()[-len(want) :].cpu(), want, 3e-3),
        }

    ours = contender(qb)
    return {
        "ours": ours["run"],
        "check": ours["check"],
        "peers": {"bitsandbytes": contender},
        "bytes": x.nbytes + codes.nbytes + state.absmax.nbytes,
        "eager": True,  # a call is long enough to hide Python
    }


def cases(device, quick):
    size = 2**16 if quick else 2**28 if device.type == "cuda" else 2**24
    for name, suffix in ("8-bit", "blockwise"), ("NF4", "nf4"):
        for back in (False, True):
            yield {
                "name": f"{size:,} values",
                "params": {"step": f"{name} {'de' * back}quantize"},
                "setup": partial(setup, device, size, suffix, back),
            }
