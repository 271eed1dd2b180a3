"""EXL3's checkpoints, which exllamav3 writes."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from qkit_codebooks import exl3_spec, from_exl3, to_exl3
from torch import Tensor

from ...formats import QuantizedWeight
from ...formats.exl3 import BLOCK, Exl3Format, Exl3Pieces
from ...layers.bitsandbytes_keys import take
from .base import Container
from .codes import expect, owners

_MARKS = {"mcg": 0xCBAC1FED - 2**32, "mul1": 0x83DCD12D - 2**32}  # each codebook's multiplier, as int32
_TILE, _VERSION = 16, "1.6.5"  # the release of exllamav3 whose layout this is


def _scales(found: Mapping[str, Tensor], at: str, key: str, size: int) -> Tensor:
    """Old files have only signs, sixteen to a word."""
    if f"{at}{key}h" in found or f"{at}{key}" not in found:
        expect(found, f"{at}{key}h", None, size)
        return found[f"{at}{key}h"]
    expect(found, at + key, torch.int16, size // 16)
    return (1 - 2 * (found[at + key][:, None] >> torch.arange(16) & 1)).flatten().half()


def _layer(tensors: dict[str, Tensor], at: str) -> QuantizedWeight:
    """At its padded size."""
    found = {
        at + key: t for key, t in take(tensors, at, ("trellis", "suh", "svh", "su", "sv", "bias", *_MARKS)).items()
    }
    across, down, words = expect(found, f"{at}trellis", torch.int16, None, None, None)
    if across * _TILE % BLOCK or down * _TILE % BLOCK:
        raise ValueError(f"{at}trellis must hold whole blocks of {BLOCK} features, got {[across, down, words]}")
    marks = {name: found[at + name] for name in _MARKS if at + name in found}
    for name, mark in marks.items():
        if len(marks) > 1 or mark.dtype != torch.int32 or mark.flatten().tolist() != [_MARKS[name]]:
            raise ValueError(f"{at}{name} must be the only codebook, and the int32 {_MARKS[name]}, got {mark.tolist()}")
    try:
        spec = exl3_spec(next(iter(marks), "3inst"), words / _TILE, down * _TILE, across * _TILE)
    except ValueError as error:
        raise ValueError(f"{at}trellis: {error}") from error
    own = {"SU": _scales(found, at, "su", spec.in_features), "SV": _scales(found, at, "sv", spec.out_features)}
    own |= {"bias": found[f"{at}bias"]} if f"{at}bias" in found else {}
    return QuantizedWeight(Exl3Format(spec), {"weight": from_exl3(found[f"{at}trellis"], spec), **own}, math.nan)


def _stored(format: Any, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The small factor goes to the inputs' side, which keeps a product in float16 within its range."""
    (outputs, inputs), size = format.spec.padded_shape, tensors["SV"].float().square().mean().sqrt().clamp(min=1e-30)
    scales = {"suh": (tensors["SU"] * size, inputs), "svh": (tensors["SV"] / size, outputs)}
    scales |= {"bias": (tensors["bias"], outputs)} if "bias" in tensors else {}
    stored = {key: F.pad(tensor, (0, length - len(tensor))).half() for key, (tensor, length) in scales.items()}
    if not all(tensor.isfinite().all() for tensor in stored.values()):
        raise ValueError("a layer's scales and bias must fit float16 to be stored in EXL3")
    mode = format.spec.code.decode_mode
    stored |= {mode: torch.tensor(_MARKS[mode], dtype=torch.int32)} if mode in _MARKS else {}
    return stored | {"trellis": to_exl3(tensors["weight"], format.spec)}


def _matrices(weight: QuantizedWeight, sides: int) -> Iterator[tuple[int, int, Any, dict[str, Tensor]]]:
    format: Any = weight.format
    if isinstance(format, Exl3Pieces):
        yield from format.matrices(weight.tensors)
        return
    part = format.resized((format.shape[0] // sides, format.shape[1]))
    for expert, (words, SU, SV) in enumerate(
        zip(*(weight.tensors[key] for key in ("weight", "SU", "SV")), strict=True)
    ):
        for side in range(sides):
            yield expert, side, part, {"weight": words.chunk(sides)[side], "SU": SU, "SV": SV.chunk(sides)[side]}


class Exl3(Container):
    format, is_the_output = Exl3Format, True

    def read(self, config: Mapping[str, Any], tensors: dict[str, Tensor]) -> dict[str, QuantizedWeight]:
        if (config.get("quantization_config") or {}).get("quant_method") != "exl3":
            return {}
        return {at[:-1]: _layer(tensors, at) for at in owners(tensors, "trellis")}

    def fitted(self, name: str, weight: QuantizedWeight, shape: tuple[int, int]) -> QuantizedWeight:
        format: Any = weight.format
        if (own := format.resized(shape)).spec.padded_shape != format.shape:
            raise ValueError(f"{name} has shape {list(shape)} in this model, but is stored as {list(format.shape)}")
        sizes = {"SU": shape[1], "SV": shape[0], "bias": shape[0]}
        return QuantizedWeight(own, {key: tensor[: sizes.get(key)] for key, tensor in weight.tensors.items()}, math.nan)

    def stacked(self, name: str, matrices: Sequence[QuantizedWeight], experts: int) -> QuantizedWeight:
        if any("bias" in each.tensors for each in matrices):
            raise ValueError(f"{name} must have no biases, which qkit does not read for EXL3's experts")
        return Exl3Pieces.stacked(matrices, experts)

    def folder_config(self, layers: Sequence[Any], head: Any) -> dict[str, Any]:
        pairs = [(getattr(format, "formats", [format])[0].spec.code.K, weights) for format, weights in layers]
        bits = round(sum(bits * weights for bits, weights in pairs) / max(sum(weights for _, weights in pairs), 1), 2)
        widths = {"bits": bits, "head_bits": 16 if head is None else head.spec.code.K}
        return {"quant_method": "exl3", "version": _VERSION, **widths, "codebook": "mul1", "out_scales": "always"}

    def folder_tensors(self, weight: QuantizedWeight, names: Sequence[Sequence[str]] | str) -> dict[str, Tensor]:
        if isinstance(names, str):
            return {f"{names}.{key}": tensor for key, tensor in _stored(weight.format, weight.tensors).items()}
        return {
            f"{names[expert][side]}.{key}": tensor
            for expert, side, format, tensors in _matrices(weight, len(names[0]))
            for key, tensor in _stored(format, tensors).items()
        }
