"""Quantized layers, checkpoints and the `qkit` command. transformers is imported only when a model is asked for."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

import torch

from .formats import QuantizedWeight, WeightFormat
from .formats.trellis import TrellisFormat
from .layers import QuantizedLinear, TrellisLinear

if TYPE_CHECKING:
    from transformers import PreTrainedModel

__all__ = ["QuantizedLinear", "QuantizedWeight", "TrellisFormat", "TrellisLinear", "WeightFormat", "load"]


def load(
    path_or_id: str | os.PathLike[str],
    device: torch.device | str = "cpu",
    dtype: torch.dtype | None = None,
    *,
    trust_remote_code: bool = False,
) -> PreTrainedModel:
    """Opens a qkit checkpoint, or an ordinary causal language model, as a transformers model in eval mode.

    Args:
        path_or_id: A folder, or a model's name on the Hugging Face Hub.
        device: Where the model goes.
        dtype: Of the activations and the dense tensors; packed layers keep what they stored. By default float32 on
            the CPU, where 16-bit arithmetic is slow, and the model's own dtype elsewhere.
        trust_remote_code: Allow the model's folder to bring Python code.

    Raises:
        ValueError: The model cannot be found, or its tensors disagree with its config.
    """
    from .models.loading import load_model

    return load_model(os.fspath(path_or_id), device, dtype, trust_remote_code)
