"""GPTQ, as AutoGPTQ, GPTQModel and auto-round write it."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .codes import Coded, LayerDecoder, Tensors, expect, fields, groups_of, owners, require

_WIDTHS = 4, 2, 3, 8


def _own(settings: Mapping[str, Any], name: str) -> dict[str, Any]:
    """With the first of the `dynamic` overrides that matches."""
    rules = (settings.get("dynamic") or {}).items()
    return {**settings, **next((own for rule, own in rules if re.match(rule.removeprefix("+:"), name)), {})}


def _zeros(words: Tensor, bits: int, count: int, is_v1: bool) -> Tensor:
    """Version 1 stores one less. GPTQModel subtracts from the whole word, so that a zero borrows from its neighbour."""
    if not is_v1 or bits == 3:
        return (fields(words, bits, count) + is_v1) % (1 << bits)
    return fields((words.long() + 0xFFFFFFFF // ((1 << bits) - 1)).to(torch.int32), bits, count)


def _layer(settings: Mapping[str, Any], shapes: Tensors, at: str, is_v1: bool) -> Coded:
    bits, (words, outputs) = (
        require(settings, "bits", *_WIDTHS),
        expect(shapes, f"{at}qweight", torch.int32, None, None),
    )
    inputs = expect(shapes, f"{at}g_idx", torch.int32, None)[0] if f"{at}g_idx" in shapes else 32 * words // bits
    if type(size := settings.get("group_size", 128)) is not int or not (size > 0 or size == -1):
        raise ValueError(f"group_size must be positive or -1, got {size!r}")
    if settings.get("desc_act") and size != -1:
        expect(shapes, f"{at}g_idx", torch.int32, inputs)
    groups = -(-inputs // (size := inputs if size == -1 else size))
    expect(shapes, f"{at}qweight", torch.int32, -(-inputs * bits // 32), outputs)
    expect(shapes, f"{at}qzeros", torch.int32, groups, -(-outputs * bits // 32))
    expect(shapes, f"{at}scales", None, groups, outputs)

    def decode(files: Tensors) -> Tensor:
        group, zeros = (
            groups_of(files, f"{at}g_idx", inputs, size, groups),
            _zeros(files[f"{at}qzeros"], bits, outputs, is_v1),
        )
        return files[f"{at}scales"].float().T[:, group] * (
            fields(files[f"{at}qweight"].T, bits, inputs) - zeros.T[:, group]
        )

    return Coded([at + key for key in ("qweight", "qzeros", "scales", "g_idx")], (outputs, inputs), decode)


class Gptq(LayerDecoder):
    method = "gptq"

    def layers(self, settings: Mapping[str, Any], shapes: Tensors, files: Tensors) -> dict[str, Coded]:
        versions = {
            require(settings, key, "gptq", "gptq_v2") for key in ("checkpoint_format", "format") if settings.get(key)
        }
        if len(versions) > 1:
            raise ValueError("checkpoint_format and format must agree, got 'gptq' and 'gptq_v2'")
        require(settings, "is_marlin_format", False)
        require(settings, "pack_dtype", "int32", "torch.int32")
        return {
            f"{at}weight": _layer(_own(settings, at[:-1]), shapes, at, "gptq_v2" not in versions)
            for at in owners(shapes, "qweight")
        }
