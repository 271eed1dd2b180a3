"""Functions that leave a model as `from_pretrained` would have returned it."""

import os
from typing import Any

import torch
from torch import Tensor

from ...checkpoints.description import METHOD, describe, formats_in
from ...checkpoints.loading import load_model
from ...hf.swap import packed_formats
from ...hf.unpack import restore_layers
from ...quantize.in_memory import quantize_in_place
from .quantizer import QkitConfig, mark_dense, mark_quantized


def load(path_or_id: str, device: torch.device | str, dtype: torch.dtype | None, trust_remote_code: bool) -> Any:
    """See `qkit_modules.load`."""
    model = load_model(path_or_id, device, dtype, trust_remote_code)
    return mark_quantized(model, describe(formats)) if (formats := packed_formats(model)) else model


def quantize_model(
    model: Any,
    config: QkitConfig | None = None,
    *,
    calibration: str | os.PathLike[str] | Tensor | None = None,
    tokenizer: Any = None,
    calibration_tokens: int | None = None,
    seed: int = 0,
) -> Any:
    """Replaces a causal language model's layers and experts by packed ones, and returns the model.

    If it fails or is interrupted, the model is unchanged.

    Args:
        config: By default, 4-bit trellis codes.
        calibration: A text file, or token ids [windows, length]. By default the model samples its own text. Only
            trellis codes use any.
        tokenizer: By default, the one in the folder that the model came from.
        calibration_tokens: How many tokens to take from the file, or to sample.
    """
    if not isinstance(config, QkitConfig | None):
        raise TypeError(f"config must be a QkitConfig, got {type(config).__name__}")
    formats = quantize_in_place(
        model, (config or QkitConfig()).recipe, calibration, tokenizer, calibration_tokens, seed
    )
    return mark_quantized(model, describe(formats))


def settle(model: Any) -> None:
    """Keeps the config true after adapters have been merged into some of the layers."""
    if getattr(model, "quantization_method", None) != METHOD:
        return
    listed, packed = formats_in(model.config.quantization_config.to_dict()), packed_formats(model)
    if merged := {name: m for name, m in model.named_modules() if name in listed and name not in packed}:
        restore_layers(model, merged)
    if not packed:
        mark_dense(model)
    elif packed != listed:
        mark_quantized(model, describe(packed))
