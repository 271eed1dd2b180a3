"""Quantized layers, checkpoints and the `qkit` command. transformers is imported only when a model is asked for."""

from __future__ import annotations

from . import _threads  # noqa: F401

# isort: split
import importlib
import os
from typing import TYPE_CHECKING, Any

import torch

from . import _on_import
from ._runtime.warning import SlowPathWarning
from .checkpoints import foreign  # noqa: F401 (it registers the containers)
from .formats import Gate, QuantizedWeight, Rows, WeightFormat
from .formats.exl3 import Exl3Format
from .formats.four_bit import FP4Format, NF4Format
from .formats.int8 import Int8Format
from .formats.mxfp4 import MXFP4Format
from .formats.trellis import TrellisFormat
from .integrations import data_parallel  # noqa: F401 (it patches torch's wrappers)
from .layers import (
    Embedding4bit,
    Embedding8bit,
    EmbeddingFP4,
    EmbeddingNF4,
    Experts,
    Linear4bit,
    Linear8bitLt,
    LinearFP4,
    LinearNF4,
    MoE,
    MXFP4Linear,
    QuantizedEmbedding,
    QuantizedLinear,
    StableEmbedding,
    TrellisLinear,
)

if TYPE_CHECKING:
    from transformers import PreTrainedModel

    from .generation.decoder import Decoder
    from .integrations.transformers.api import quantize_model
    from .integrations.transformers.quantizer import QkitConfig

__all__ = [
    "Decoder",
    "Embedding4bit",
    "Embedding8bit",
    "EmbeddingFP4",
    "EmbeddingNF4",
    "Exl3Format",
    "Experts",
    "FP4Format",
    "Gate",
    "Int8Format",
    "Linear4bit",
    "Linear8bitLt",
    "LinearFP4",
    "LinearNF4",
    "MXFP4Format",
    "MXFP4Linear",
    "MoE",
    "NF4Format",
    "QkitConfig",
    "QuantizedEmbedding",
    "QuantizedLinear",
    "QuantizedWeight",
    "Rows",
    "SlowPathWarning",
    "StableEmbedding",
    "TrellisFormat",
    "TrellisLinear",
    "WeightFormat",
    "load",
    "quantize_model",
]

_NEED_TRANSFORMERS = {
    "Decoder": ".generation.decoder",
    "QkitConfig": ".integrations.transformers.quantizer",
    "quantize_model": ".integrations.transformers.api",
}
_on_import.follow("transformers.quantizers.auto", with_module=f"{__name__}.integrations.transformers.quantizer")
_on_import.follow("transformers.quantizers.auto", with_module=f"{__name__}.integrations.transformers.exl3")
_on_import.follow("transformers.modeling_utils", with_module=f"{__name__}.integrations.transformers.patches")
_on_import.follow("accelerate.hooks", with_module=f"{__name__}.integrations.accelerate")
_on_import.follow("trl.trainer.utils", with_module=f"{__name__}.integrations.trl")
_on_import.follow("peft", with_module=f"{__name__}.integrations.peft.patches")


def __getattr__(name: str) -> Any:
    if name in _NEED_TRANSFORMERS:
        return getattr(importlib.import_module(_NEED_TRANSFORMERS[name], __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def load(
    path_or_id: str | os.PathLike[str],
    device: torch.device | str = "cpu",
    dtype: torch.dtype | None = None,
    *,
    trust_remote_code: bool = False,
) -> PreTrainedModel:
    """Opens a folder as the transformers model that its config names, in eval mode.

    It may be dense, or a checkpoint of qkit, QTIP or bitsandbytes, or gpt-oss in MXFP4, whose weights stay packed. FP8,
    compressed-tensors, GPTQ and AWQ are decoded, with a warning. An adapter in the model's folder is loaded with it.

    Args:
        path_or_id: A folder, or a model's name on the Hugging Face Hub.
        device: Where the model goes.
        dtype: Of the activations and the dense tensors; packed layers keep what they stored. By default float32 on
            the CPU, where 16-bit arithmetic is slow, and the model's own dtype elsewhere.
        trust_remote_code: Allow the model's folder to bring Python code.

    Raises:
        ValueError: The model cannot be found, or its tensors disagree with its config.
    """
    from .integrations.transformers import api

    return api.load(os.fspath(path_or_id), device, dtype, trust_remote_code)
