"""Each optimizer under the names that fix its bit width, and the `Paged` names, which change nothing."""

from typing import Any

from ._families import LAMB, LARS, SGD, Adagrad, Adam, AdamW, AdEMAMix, Lion, RMSprop


def _variant(family: type, bits: int | None = None, prefix: str = "") -> Any:
    name = f"{prefix}{family.__name__}{f'{bits}bit' if bits else ''}"
    doc = f"`{family.__name__}`{f' with {bits}-bit state' if bits else ''}.{' Nothing is paged.' if prefix else ''}"
    return type(name, (family,), {"_fixed_bits": bits, "__doc__": doc, "__module__": __package__})


Adam8bit, Adam32bit = _variant(Adam, 8), _variant(Adam, 32)
AdamW8bit, AdamW32bit = _variant(AdamW, 8), _variant(AdamW, 32)
AdEMAMix8bit, AdEMAMix32bit = _variant(AdEMAMix, 8), _variant(AdEMAMix, 32)
Lion8bit, Lion32bit = _variant(Lion, 8), _variant(Lion, 32)
LAMB8bit, LAMB32bit = _variant(LAMB, 8), _variant(LAMB, 32)
SGD8bit, SGD32bit = _variant(SGD, 8), _variant(SGD, 32)
LARS8bit, LARS32bit = _variant(LARS, 8), _variant(LARS, 32)
RMSprop8bit, RMSprop32bit = _variant(RMSprop, 8), _variant(RMSprop, 32)
Adagrad8bit, Adagrad32bit = _variant(Adagrad, 8), _variant(Adagrad, 32)
PagedAdam, PagedAdam8bit, PagedAdam32bit = (_variant(Adam, bits, "Paged") for bits in (None, 8, 32))
PagedAdamW, PagedAdamW8bit, PagedAdamW32bit = (_variant(AdamW, bits, "Paged") for bits in (None, 8, 32))
PagedAdEMAMix, PagedAdEMAMix8bit, PagedAdEMAMix32bit = (_variant(AdEMAMix, bits, "Paged") for bits in (None, 8, 32))
PagedLion, PagedLion8bit, PagedLion32bit = (_variant(Lion, bits, "Paged") for bits in (None, 8, 32))

__all__ = [
    "AdEMAMix8bit",
    "AdEMAMix32bit",
    "Adagrad8bit",
    "Adagrad32bit",
    "Adam8bit",
    "Adam32bit",
    "AdamW8bit",
    "AdamW32bit",
    "LAMB8bit",
    "LAMB32bit",
    "LARS8bit",
    "LARS32bit",
    "Lion8bit",
    "Lion32bit",
    "PagedAdEMAMix",
    "PagedAdEMAMix8bit",
    "PagedAdEMAMix32bit",
    "PagedAdam",
    "PagedAdam8bit",
    "PagedAdam32bit",
    "PagedAdamW",
    "PagedAdamW8bit",
    "PagedAdamW32bit",
    "PagedLion",
    "PagedLion8bit",
    "PagedLion32bit",
    "RMSprop8bit",
    "RMSprop32bit",
    "SGD8bit",
    "SGD32bit",
]
