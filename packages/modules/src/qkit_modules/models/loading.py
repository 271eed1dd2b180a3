"""Opens checkpoints and ordinary models."""

import contextlib
import re
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM, GenerationConfig

from ..formats import WeightFormat
from ..layers import linear_for, mismatch
from .checkpoint import formats_in, tied_names
from .source import checked_device, first_line, model_folder, read_config, read_tensors
from .structure import dense_weight, is_linear


def default_dtype(device: torch.device) -> torch.dtype | None:
    """None stands for the model's own."""
    return torch.float32 if device.type == "cpu" else None


@contextlib.contextmanager
def _building(folder: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a model's constructor may raise anything about a config
        raise ValueError(f"cannot build the model in {folder}: {type(error).__name__}: {first_line(error)}") from error


def load_dense(folder: Path, config: Any, dtype: torch.dtype | None, trust_remote_code: bool) -> tuple[Any, list[str]]:
    """An unquantized model on the CPU, and the stored tensors that it has no use for.

    Refuses a model that transformers would fill up with random weights.
    """
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING and not getattr(config, "auto_map", None):
        raise ValueError(f"{folder} must hold a causal language model, got one of type {config.model_type!r}")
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
    return model, sorted(found["unexpected_keys"])


@contextlib.contextmanager
def _parameters_on_meta() -> Iterator[None]:
    """Buffers stay real, since some, such as rotary frequencies, are computed and never stored."""
    thread = threading.get_ident()

    def hook(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        if parameter.is_meta or threading.get_ident() != thread:
            return None
        return nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    with register_module_parameter_registration_hook(hook):
        yield


def _insert_empty_layers(model: nn.Module, formats: Mapping[str, WeightFormat]) -> None:
    modules: dict[str, Any] = dict(model.named_modules())
    for name, form in formats.items():
        if not is_linear(modules.get(name)):
            raise ValueError(f"{name} is not a linear layer of this model")
        if (shape := tuple(dense_weight(modules[name]).shape)) != form.shape:
            raise ValueError(f"{name} has shape {list(shape)} in this model, but is stored as {list(form.shape)}")
        model.set_submodule(name, linear_for(form, form.stored(), modules[name].bias))


def _checked_state(model: Any, formats: Mapping[str, WeightFormat], stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The state dict to assign, if every stored tensor is one that the model expects."""
    expected, state = model.state_dict(keep_vars=True), {}
    kept_wide = model._get_dtype_plan(model.dtype)  # what `from_pretrained` would keep in float32
    if unknown := sorted(stored.keys() - expected.keys()):
        raise ValueError(f"{unknown[0]} is not a tensor of this model")
    for names in tied_names(model):
        present = [name for name in names if name in stored] or names[:1]
        for name in present:
            if problem := mismatch(name, stored.get(name), expected[name]):
                raise ValueError(problem)
            tensor, (owner, _, key) = stored[name], name.rpartition(".")
            dtype, is_parameter = tensor.dtype, isinstance(expected[name], nn.Parameter)
            if is_parameter and not tensor.isfinite().all():  # a buffer may be a mask, which holds infinities
                raise ValueError(f"{name} must be finite")
            if tensor.is_floating_point() and (owner not in formats or key == "bias"):
                wide = any(re.search(pattern.replace("*", ".*"), name) for pattern in kept_wide)
                dtype = torch.float32 if wide else expected[name].dtype
            tensor = tensor.to(dtype, copy=True)  # off the mapped file, which may change under the model
            state[name] = nn.Parameter(tensor, expected[name].requires_grad) if is_parameter else tensor
        state |= {name: state[present[0]] for name in names if name not in present}
    return state


def _load_quantized(folder: Path, config: Any, dtype: torch.dtype | None, trust_remote_code: bool) -> Any:
    stored = read_tensors(folder)
    try:
        formats = formats_in(config.quantization_config)
        with _building(folder), _parameters_on_meta():
            model = AutoModelForCausalLM.from_config(
                config, dtype=dtype or config.dtype, trust_remote_code=trust_remote_code
            )
        _insert_empty_layers(model, formats)
        model.load_state_dict(_checked_state(model, formats, stored), assign=True)
    except (ValueError, RuntimeError) as error:
        problem = str(error).splitlines()[-1].strip()  # torch lists one problem a line, under a heading
        raise ValueError(f"checkpoint {folder} is refused: {problem}") from error
    model._weight_conversions = []  # so that `save_pretrained` keeps the names that we read
    if (folder / "generation_config.json").is_file():
        model.generation_config = GenerationConfig.from_pretrained(folder)
    return model


def load_model(path_or_id: str, device: torch.device | str, dtype: torch.dtype | None, trust_remote_code: bool) -> Any:
    """See `qkit_modules.load`."""
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise ValueError(f"dtype must be a float torch.dtype, got {dtype!r}")
    device = checked_device(device)
    folder = model_folder(path_or_id, trust_remote_code)
    config = read_config(folder, trust_remote_code)
    arguments = folder, config, dtype or default_dtype(device), trust_remote_code
    model = _load_quantized(*arguments) if getattr(config, "quantization_config", None) else load_dense(*arguments)[0]
    return model.to(device).eval()
