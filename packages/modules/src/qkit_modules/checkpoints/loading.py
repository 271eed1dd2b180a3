"""Opens our checkpoints, other libraries', and ordinary models."""

import contextlib
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM, GenerationConfig

from ..formats import FORMATS
from ..hf.folder import checked_device, first_line, is_quantized, model_folder, read_config, read_tensors
from ..hf.stored import Stored, tied_names
from ..hf.swap import packed_parts, state_of, swap_in_empty
from ..integrations.transformers.quantizer import mark_quantized
from ..layers import PackedModule, mismatch
from .writing import METHOD, describe, formats_in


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


class Opened:
    """A model whose parameters are on the meta device, and the stored tensors that fit them, checked but not read.

    Attributes:
        sources: For each name in the state dict, that of the stored tensor, which differs if it is tied to another.
        dtypes: For each name, the dtype in which the model runs it.
    """

    def __init__(self, model: Any, stored: Stored, strict: bool) -> None:
        """If `strict`, the files may hold nothing that the model has no use for."""
        self.model, self.stored, self.sources = model, stored, dict[str, str]()
        if unknown := [key for key in stored.unused if strict and not key.endswith("inv_freq")]:
            raise ValueError(f"{unknown[0]} is not a tensor of this model")
        expected = model.state_dict(keep_vars=True)
        for names in tied_names(model):
            present = [name for name in names if name in stored.shapes] or names[:1]
            for name in present:
                if problem := mismatch(name, stored.shapes.get(name), expected[name]):
                    raise ValueError(problem)
            self.sources |= dict.fromkeys(names, present[0])
            for name in present[1:]:
                if not torch.equal(*stored.read([name, present[0]]).values()):  # tied in the config only
                    owner, _, key = name.rpartition(".")
                    setattr(model.get_submodule(owner), key, nn.Parameter(torch.empty_like(expected[name])))
                    self.sources[name] = name
        self.parameters = {name for name, tensor in expected.items() if isinstance(tensor, nn.Parameter)}
        wide = model._get_dtype_plan(model.dtype)  # what `from_pretrained` would keep in float32
        self.dtypes = {
            name: torch.float32
            if tensor.is_floating_point() and any(re.search(pattern.replace("*", ".*"), name) for pattern in wide)
            else tensor.dtype
            for name, tensor in expected.items()
        }
        self.packed: set[str] = set()
        modules = {name: module for name, module in model.named_modules() if isinstance(module, PackedModule)}
        for owner, module in modules.items():
            self.packed |= {f"{owner}.{name}" for part in module.parts.values() for name in part.attributes.values()}
        self.dtypes |= {name: stored.shapes[name].dtype for name in self.packed & self.parameters}
        tensors = stored.open_files()
        for owner, module in modules.items():
            for problem in module.wrong_constants(tensors, f"{owner}."):
                raise ValueError(problem)

    def read(self, names: Iterable[str], device: torch.device) -> Iterator[tuple[str, Tensor]]:
        """Copies of the stored tensors, since the files may change under the model. A tied one comes once."""
        for batch in self.stored.batches(dict.fromkeys(self.sources[name] for name in names)):
            for name, tensor in batch.items():
                tensor = tensor.to(device, self.dtypes[name], copy=True, memory_format=torch.contiguous_format)
                is_weight = name in self.parameters or name in self.packed  # a buffer may be a mask of infinities
                if is_weight and tensor.numel() and not torch.stack(tensor.aminmax()).isfinite().all():
                    raise ValueError(f"weights must be finite, but {name} holds NaN or infinity")
                yield name, tensor


def _adopt(model: Any, folder: Path) -> Callable[[], Mapping[str, Tensor]]:
    """Gives the model the layers of another library's checkpoint, and returns its tensors under our names."""
    settings, tensors = model.config.to_dict(), read_tensors(folder)
    found = {name: weight for kind in FORMATS.values() for name, weight in kind.adopt(settings, tensors).items()}
    if not found:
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
    with _building(folder), _parameters_on_meta():
        model = AutoModelForCausalLM.from_config(config, dtype=dtype, trust_remote_code=trust_remote_code)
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
    formats = {name: module.parts[part].format for name, (module, part) in packed_parts(model).items()}
    return mark_quantized(model, describe(formats))


def load_model(path_or_id: str, device: torch.device | str, dtype: torch.dtype | None, trust_remote_code: bool) -> Any:
    """See `qkit_modules.load`."""
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise ValueError(f"dtype must be a float torch.dtype, got {dtype!r}")
    device = checked_device(device)
    folder = model_folder(path_or_id, trust_remote_code)
    config = read_config(folder, trust_remote_code)
    _check_causal(folder, config)
    arguments = folder, config, dtype or default_dtype(device), trust_remote_code
    model = _load_quantized(*arguments, device) if is_quantized(config) else _load_dense(*arguments)
    return model.to(device).eval()
