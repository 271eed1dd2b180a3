"""Opens our checkpoints, other libraries', and ordinary models."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import Tensor, nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM, GenerationConfig

from ..hf.folder import checked_device, first_line, is_quantized, model_folder, read_config, read_tensors
from ..hf.opened import Opened
from ..hf.stored import Stored
from ..hf.swap import state_of, swap_in_empty
from .description import METHOD, formats_in
from .foreign.format_hooks import read_layers


def default_dtype(device: torch.device) -> torch.dtype | None:
    """None stands for the model's own."""
    return torch.float32 if device.type == "cpu" else None


@contextlib.contextmanager
def _building(folder: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a model's constructor may raise anything about a config
        raise ValueError(f"cannot build the model in {folder}: {type(error).__name__}: {first_line(error)}") from error


def _load_dense(folder: Path, config: Any, dtype: torch.dtype | None, trust_remote_code: bool) -> Any:
    """An unquantized model on the CPU. Refuses one that transformers would fill up with random weights."""
    read_tensors(folder)  # for its clear errors about damaged and pickled files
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
    if wrong := sorted({*found["missing_keys"], *(entry[0] for entry in found["mismatched_keys"])}):
        raise ValueError(
            f"{folder} disagrees with its config: {len(wrong)} tensors are missing or misshapen, {wrong[0]} first"
        )
    return model


def _adopt(model: Any, folder: Path) -> Callable[[], Mapping[str, Tensor]]:
    """Gives the model the layers of another library's checkpoint, and returns its tensors under our names."""
    settings, tensors = model.config.to_dict(), read_tensors(folder)
    if not (found := read_layers(settings, tensors)):
        method = (settings.get("quantization_config") or {}).get("quant_method", "qtip")
        raise ValueError(f"it has no layer of qkit, QTIP, bitsandbytes or gpt-oss's MXFP4; quant_method is {method!r}")
    names = Stored(model, dict)
    renamed = {name: names.renamed(f"{name}.weight")[0] for name in found}
    found = {
        renamed[name].removesuffix(".weight") if renamed[name] in names.state else name: found[name] for name in found
    }
    tensors |= state_of(model, found)
    swap_in_empty(model, {name: weight.format for name, weight in found.items()})
    return lambda: tensors


@contextlib.contextmanager
def _refusing(folder: Path, config: Any) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, RuntimeError) as error:
        verdict = f"checkpoint {folder} is refused" if is_quantized(config) else f"{folder} disagrees with its config"
        raise ValueError(f"{verdict}: {first_line(error)}") from error


def _check_causal(folder: Path, config: Any) -> None:
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING and not getattr(config, "auto_map", None):
        raise ValueError(f"{folder} must hold a causal language model, got one of type {config.model_type!r}")


def open_model(folder: Path, config: Any, dtype: torch.dtype | None, trust_remote_code: bool) -> Opened:
    """With no dtype, the model has its own."""
    _check_causal(folder, config)
    floats = [t.dtype for t in read_tensors(folder).values() if t.is_floating_point() and t.itemsize > 1]
    dtype = dtype or config.dtype or (floats or [torch.float32])[0]
    with _building(folder):
        with init_empty_weights(include_buffers=False):  # some buffers, such as rotary frequencies, are never stored
            model = AutoModelForCausalLM.from_config(config, dtype=dtype, trust_remote_code=trust_remote_code)
        model.tie_weights()
        if (folder / "generation_config.json").is_file():
            model.generation_config = GenerationConfig.from_pretrained(folder)
    with _refusing(folder, config):
        description = getattr(config, "quantization_config", None) or {}
        if ours := description.get("quant_method") == METHOD:
            swap_in_empty(model, formats_in(description))
        files = _adopt(model, folder) if is_quantized(config) and not ours else lambda: read_tensors(folder)
        return Opened(model, Stored(model, files, converts=not ours), strict=is_quantized(config))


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


def load_model(path_or_id: str, device: torch.device | str, dtype: torch.dtype | None, trust_remote_code: bool) -> Any:
    """As `qkit_modules.load`, but transformers is not told that the model is quantized."""
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise ValueError(f"dtype must be a float torch.dtype, got {dtype!r}")
    device = checked_device(device)
    folder = model_folder(path_or_id, trust_remote_code)
    config = read_config(folder, trust_remote_code)
    _check_causal(folder, config)
    arguments = folder, config, dtype or default_dtype(device), trust_remote_code
    model = _load_quantized(*arguments, device) if is_quantized(config) else _load_dense(*arguments)
    return model.to(device).eval()
