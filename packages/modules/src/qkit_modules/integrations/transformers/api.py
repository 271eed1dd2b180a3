"""Functions that leave a model as `from_pretrained` would have returned it."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...checkpoints.description import METHOD, formats_in
from ...checkpoints.loading import load_model
from ...hf.adapters import adapter_files, attach
from ...hf.folder import checked_device, has_adapter, model_folder
from ...hf.swap import own_config, packed_formats
from ...hf.unpack import decode_modules, restore_layers
from ...layers import Experts, PackedModule, TiedHead
from ...quantize.in_memory import quantize_in_place
from .quantizer import QkitConfig, mark_dense, mark_quantized


def load(path_or_id: str, device: torch.device | str, dtype: torch.dtype | None, trust_remote_code: bool) -> Any:
    """See `qkit_modules.load`."""
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise ValueError(f"dtype must be a float torch.dtype, got {dtype!r}")
    device, folder = checked_device(device), model_folder(path_or_id, trust_remote_code)
    if has_adapter(folder):
        adapter_files(folder)
    model = load_model(folder, device, dtype, trust_remote_code)
    if packed_formats(model):
        mark_quantized(model)
    if has_adapter(folder) and not getattr(model, "peft_config", None):  # `from_pretrained` gives a dense model its own
        attach(model, folder)
    return model.eval()


def load_adapted(
    folder: Path, adapter: Path | None, device: str, dtype: torch.dtype | None, trust_remote_code: bool
) -> Any:
    """With an adapter from elsewhere."""
    if adapter is None or adapter.samefile(folder):
        return load(str(folder), device, dtype, trust_remote_code)
    adapter_files(adapter)
    attach(model := load(str(folder), device, dtype, trust_remote_code), adapter)
    return model


def quantize_model(
    model: Any,
    config: QkitConfig | None = None,
    *,
    calibration: str | os.PathLike[str] | Tensor | None = None,
    tokenizer: Any = None,
    calibration_tokens: int | None = None,
    seed: int = 0,
    mix: bool = True,
) -> Any:
    """Replaces a causal language model's layers and experts by packed ones, and returns the model.

    If it fails or is interrupted, the model is unchanged.

    Args:
        config: By default, 4-bit trellis codes.
        calibration: A text file, or token ids [windows, length]. By default the model samples its own text. Only
            trellis codes use any.
        tokenizer: By default, the one in the folder that the model came from.
        calibration_tokens: How many tokens to take from the file, or to sample.
        mix: Whether half of those are the model's own samples when there is a file.
    """
    if not isinstance(config, QkitConfig | None):
        raise TypeError(f"config must be a QkitConfig, got {type(config).__name__}")
    quantize_in_place(model, (config or QkitConfig()).recipe, calibration, tokenizer, calibration_tokens, seed, mix)
    return mark_quantized(model)


def settle(model: Any) -> None:
    """Keeps the config true after adapters have been merged into some of the layers."""
    if getattr(model, "quantization_method", None) != METHOD:
        return
    own_config(model)
    if adapted := [module for module in model.modules() if isinstance(module, Experts) and module.added]:
        decode_modules(model, adapted, model.dtype, trains=False)
    listed, packed = formats_in(model.config.quantization_config.to_dict()), packed_formats(model)
    if merged := {name: m for name, m in model.named_modules() if name in listed and name not in packed}:
        restore_layers(model, merged)
    (mark_quantized if packed else mark_dense)(model)


def decode_ends(model: Any, modules: Iterable[Any]) -> None:
    """Makes these of its embeddings and its head dense, for a library that must read or change their weights.

    They train if their scales did.
    """
    if packed := [module for module in modules if isinstance(module, PackedModule)]:
        owners = (module.table if isinstance(module, TiedHead) else module for module in packed)
        trains = any(parameter.requires_grad for owner in owners for parameter in owner.parameters())
        decode_modules(model, packed, model.dtype, trains)
        (mark_quantized if packed_formats(model) else mark_dense)(model)
