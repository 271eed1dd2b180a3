"""Opens our checkpoints, other libraries', and ordinary models."""

import contextlib
import copy
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import Tensor, nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM

from .._memory import lack_of_memory
from ..hf.folder import (
    first_line,
    has_adapter,
    is_quantized,
    read_config,
    read_generation_config,
    weight_files,
)
from ..hf.opened import Opened
from ..hf.stored import Stored, check_not_quantized
from ..hf.swap import state_of, swap_in_empty
from ..hf.tensor_files import DamagedError, TensorFiles
from .adoption import under_model_names
from .description import METHOD, formats_in, ties_head
from .foreign.format_hooks import read_layers


def default_dtype(device: torch.device) -> torch.dtype | None:
    """None stands for the model's own."""
    return torch.float32 if device.type == "cpu" else None


@contextlib.contextmanager
def _building(folder: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a model's constructor may raise anything about a config
        if lack_of_memory(error):
            raise
        raise ValueError(f"cannot build the model in {folder}: {type(error).__name__}: {first_line(error)}") from error


def _load_dense(folder: Path, config: Any, dtype: torch.dtype | None, trust_remote_code: bool) -> Any:
    """An unquantized model on the CPU. Refuses one that transformers would fill up with random weights."""
    files = TensorFiles(weight_files(folder))
    if files.has_checksums:
        files.identity()
    if has_adapter(folder):  # transformers then reports only on the adapter's tensors
        open_model(folder, copy.deepcopy(config), dtype, trust_remote_code)
    with _building(folder):
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            folder,
            config=config,
            dtype=dtype or "auto",
            use_safetensors=True,
            trust_remote_code=trust_remote_code,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
        )
    model, found = loaded
    with _refusing(folder, config):
        check_not_quantized(files.shapes, model.state_dict())
    if wrong := sorted({*found["missing_keys"], *(entry[0] for entry in found["mismatched_keys"])}):
        raise ValueError(
            f"{folder} disagrees with its config: {len(wrong)} tensors are missing or misshapen, {wrong[0]} first"
        )
    return model


def _adopt(model: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Gives the model the layers of another library's checkpoint, and returns its tensors under our names."""
    settings = model.config.to_dict()
    if not (found := read_layers(settings, tensors)):
        method = (settings.get("quantization_config") or {}).get("quant_method", "qtip")
        raise ValueError(f"it has no layer of qkit, QTIP, bitsandbytes or gpt-oss's MXFP4; quant_method is {method!r}")
    found = under_model_names(model, found)
    tensors |= state_of(model, found)
    swap_in_empty(model, {name: weight.format for name, weight in found.items()})
    return tensors


@contextlib.contextmanager
def _refusing(folder: Path, config: Any) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, RuntimeError) as error:
        if lack_of_memory(error) or isinstance(error, DamagedError):
            raise
        verdict = f"checkpoint {folder} is refused" if is_quantized(config) else f"{folder} disagrees with its config"
        raise ValueError(f"{verdict}: {first_line(error)}") from error


def _check_causal(folder: Path, config: Any) -> None:
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING and not getattr(config, "auto_map", None):
        raise ValueError(f"{folder} must hold a causal language model, got one of type {config.model_type!r}")


def open_model(
    folder: Path, config: Any, dtype: torch.dtype | None, trust_remote_code: bool, files: TensorFiles | None = None
) -> Opened:
    """With no dtype, the model has its own. `files` are the folder's weights, if the caller has opened them."""
    _check_causal(folder, config)
    files = TensorFiles(weight_files(folder)) if files is None else files
    floats = [t.dtype for t in files.shapes.values() if t.is_floating_point() and t.itemsize > 1]
    dtype = dtype or config.dtype or (floats or [torch.float32])[0]
    with _building(folder):
        with init_empty_weights(include_buffers=False):  # some buffers, such as rotary frequencies, are never stored
            model = AutoModelForCausalLM.from_config(config, dtype=dtype, trust_remote_code=trust_remote_code)
        model.tie_weights()
        model.generation_config = read_generation_config(folder)
    with _refusing(folder, config):
        description = getattr(config, "quantization_config", None) or {}
        if ours := description.get("quant_method") == METHOD:
            swap_in_empty(model, formats_in(description), ties_head(description))
        elif not is_quantized(config):
            check_not_quantized(files.shapes, model.state_dict())
        tensors = _adopt(model, files.mapped()) if is_quantized(config) and not ours else files
        return Opened(model, Stored(model, tensors, converts=not ours), strict=is_quantized(config))


def _load_quantized(folder: Path, config: Any, dtype: torch.dtype | None, trust: bool, device: torch.device) -> Any:
    opened = open_model(folder, config, dtype, trust)
    model, expected = opened.model, opened.model.state_dict(keep_vars=True)
    with _refusing(folder, config):
        state = {
            name: nn.Parameter(tensor, expected[name].requires_grad) if name in opened.parameters else tensor
            for name, tensor in opened.read(opened.sources, device)
        }
        for name, source in opened.sources.items():  # not `load_state_dict`, which would hold both forms of a weight
            owner, _, key = name.rpartition(".")
            setattr(model.get_submodule(owner), key, state[source])
    return model


def load_model(folder: Path, device: torch.device, dtype: torch.dtype | None, trust_remote_code: bool) -> Any:
    """As `qkit_modules.load`, but a quantized model gets no adapter, and transformers is not told of its layers."""
    config = read_config(folder, trust_remote_code)
    _check_causal(folder, config)
    arguments = folder, config, dtype or default_dtype(device), trust_remote_code
    model = _load_quantized(*arguments, device) if is_quantized(config) else _load_dense(*arguments)
    return model.to(device).eval()
