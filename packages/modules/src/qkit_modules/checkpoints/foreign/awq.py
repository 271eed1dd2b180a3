"""AWQ in its usual layout, "gemm"."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .codes import Coded, LayerDecoder, Tensors, expect, fields, owners, require


def _outputs(words: Tensor) -> Tensor:
    """A word has eight of them, with the even ones in its low half."""
    return fields(words, 4, 8 * words.shape[1]).unflatten(1, (-1, 2, 4)).mT.flatten(1)


def _layer(shapes: Tensors, at: str, size: Any) -> Coded:
    inputs, words = expect(shapes, f"{at}qweight", torch.int32, None, None)
    if type(size := inputs if size == -1 else size) is not int or size <= 0 or inputs % size:
        raise ValueError(f"group_size must be -1 or divide the {inputs} inputs of {at[:-1]}, got {size!r}")
    expect(shapes, f"{at}qzeros", torch.int32, inputs // size, words)
    expect(shapes, f"{at}scales", None, inputs // size, 8 * words)

    def decode(files: Tensors) -> Tensor:
        codes = _outputs(files[f"{at}qweight"]).unflatten(0, (-1, size)) - _outputs(files[f"{at}qzeros"])[:, None]
        return (files[f"{at}scales"].float()[:, None] * codes).flatten(0, 1).T

    return Coded([at + key for key in ("qweight", "qzeros", "scales")], (8 * words, inputs), decode)


class Awq(LayerDecoder):
    method = "awq"

    def layers(self, settings: Mapping[str, Any], shapes: Tensors, files: Tensors) -> dict[str, Coded]:
        for key, value in {"version": "gemm", "format": "gemm", "bits": 4, "zero_point": True}.items():
            require(settings, key, value)
        require(settings, "backend", "autoawq", "auto", "auto_trainable")  # "llm-awq" has another layout
        return {f"{at}weight": _layer(shapes, at, settings.get("group_size", 128)) for at in owners(shapes, "qweight")}
