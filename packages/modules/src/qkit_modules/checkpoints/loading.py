"""Opens our checkpoints, other libraries', and ordinary models."""

import contextlib
import copy
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import Tensor, nn

from .._memory import lack_of_memory
from .._runtime.warning import warn_slow_again
from ..hf.adapters import Merged
from ..hf.classes import built, model_class
from ..hf.folder import (
    first_line,
    has_adapter,
    is_quantized,
    quant_method,
    read_config,
    read_generation_config,
    weight_files,
)
from ..hf.opened import Opened
from ..hf.stored import Stored, check_not_quantized
from ..hf.stream import free_bytes
from ..hf.swap import set_tied, state_of, swap_in_empty
from ..hf.tensor_files import DamagedError, LazyTensors, TensorFiles
from .adoption import under_model_names
from .decoded import foreign_tensors, no_known_layer, own_tensors
from .description import METHOD, formats_in, ties_head
from .foreign.base import CONTAINERS
from .foreign.codes import DECODERS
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
        loaded: Any = model_class(config, trust_remote_code).from_pretrained(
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


def _adopt(model: Any, config: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Gives the model the layers of another library's checkpoint, and returns its tensors under our names."""
    if not (found := read_layers(config.to_dict(), tensors)):
        raise no_known_layer(quant_method(config) or "qtip")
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


def _empty_model(folder: Path, config: Any, dtype: torch.dtype | None, trust: bool, files: LazyTensors) -> Any:
    floats = [t.dtype for t in files.shapes.values() if t.is_floating_point() and t.itemsize > 1]
    with _building(folder):
        with init_empty_weights(include_buffers=False):  # some buffers, such as rotary frequencies, are never stored
            model = built(config, dtype or config.dtype or (floats or [torch.float32])[0], trust)
        model.tie_weights()
        if model.can_generate():
            model.generation_config = read_generation_config(folder)
    return model


def open_model(
    folder: Path, config: Any, dtype: torch.dtype | None, trust_remote_code: bool, files: TensorFiles | None = None
) -> Opened:
    """With no dtype, the model has its own. `files` are the folder's weights, if the caller has opened them.

    Layers stay packed if they are in one of our formats.
    """
    files = TensorFiles(weight_files(folder)) if files is None else files
    if quant_method(config) in DECODERS:
        return open_dense(folder, config, dtype, trust_remote_code, files, dtype)
    model = _empty_model(folder, config, dtype, trust_remote_code, files)
    with _refusing(folder, config):
        if ours := quant_method(config) == METHOD:
            swap_in_empty(model, formats_in(config.quantization_config), ties_head(config.quantization_config))
        elif not is_quantized(config):
            check_not_quantized(files.shapes, model.state_dict())
        tensors = _adopt(model, config, files.mapped()) if is_quantized(config) and not ours else files
        return Opened(model, Stored(model, tensors, converts=not ours), strict=is_quantized(config))


def dense_config(config: Any) -> Any:
    config = copy.deepcopy(config)
    if quant_method(config) == METHOD and ties_head(config.quantization_config):
        config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = True
    for each in config, config.get_text_config(decoder=True):
        for name in ("quantization_config", "quip_params"):
            vars(each).pop(name, None)
    return config


def open_dense(
    folder: Path,
    config: Any,
    dtype: torch.dtype | None,
    trust: bool,
    files: TensorFiles,
    rounding: torch.dtype | None = None,
) -> Opened:
    """As `open_model`, but every layer is decoded as it is read: to `rounding`, or else to the model's own dtype."""
    if not is_quantized(config):
        return open_model(folder, copy.deepcopy(config), dtype, trust, files)
    is_padded = quant_method(config) in [each.format.name for each in CONTAINERS if each.is_the_output]
    packed = None
    if quant_method(config) == METHOD or is_padded:  # only the model knows the sizes of such layers
        packed = open_model(folder, copy.deepcopy(config), None, trust, files)
    model = _empty_model(folder, dense_config(packed.model.config if packed else config), dtype, trust, files)
    rounding = rounding or config.dtype or model.dtype
    with _refusing(folder, config):
        stored = (
            own_tensors(model, packed, rounding)
            if packed
            else foreign_tensors(model, config.to_dict(), files, rounding)
        )
        return Opened(model, stored, strict=False)


def with_adapter(folder: Path, opened: Opened, adapter: Path, trust_remote_code: bool) -> Opened:
    """A dense model, whose tensors now have the adapter merged in as they are read."""
    model, ends = opened.model, (opened.model.get_input_embeddings(), opened.model.get_output_embeddings())
    twin = _empty_model(folder, copy.deepcopy(model.config), torch.float32, trust_remote_code, opened.stored)
    merged = Opened(model, Stored(model, Merged(opened, twin, adapter), converts=False), strict=True)
    merged.stored.unused = opened.stored.unused
    if ends[1] is not None and ends[0].weight is not ends[1].weight:
        set_tied(model, False)
    return merged


def _check_room(folder: Path, opened: Opened, device: torch.device) -> None:
    size = sum(opened.stored.shapes[name].numel() * opened.dtypes[name].itemsize for name in {*opened.sources.values()})
    if size > (room := free_bytes(device)):
        raise ValueError(
            f"{folder} must be decoded to run, and would take {size / 1e9:.1f} GB in {opened.model.dtype}, but "
            f"{device} has {room / 1e9:.1f} GB free: `qkit quantize` reads it a block at a time"
        )


def fill(opened: Opened, names: Collection[str], device: torch.device) -> None:
    """Gives the model these of its tensors. `load_state_dict` would hold both forms of a weight."""
    state = dict(opened.read(names, device))
    for name in names:
        (owner, _, key), source = name.rpartition("."), opened.sources[name]
        module = opened.model.get_submodule(owner)
        if name in opened.parameters and not isinstance(state[source], nn.Parameter):
            state[source] = nn.Parameter(state[source], getattr(module, key).requires_grad)
        setattr(module, key, state[source])


def load_model(folder: Path, device: torch.device, dtype: torch.dtype | None, trust_remote_code: bool) -> Any:
    """As `qkit_modules.load`, but a quantized model gets no adapter, and transformers is not told of its layers."""
    config, dtype = read_config(folder, trust_remote_code), dtype or default_dtype(device)
    if not is_quantized(config):
        return _load_dense(folder, config, dtype, trust_remote_code).to(device).eval()
    opened = open_model(folder, config, dtype, trust_remote_code)
    if (method := quant_method(config)) in DECODERS:
        _check_room(folder, opened, device)
        warn_slow_again(f"{method} weights are decoded to {opened.model.dtype} as they load, so they save no memory")
    with _refusing(folder, config):
        if absent := [name for name in opened.model.state_dict() if name not in opened.sources]:
            raise ValueError(f"{absent[0]} is missing")
        fill(opened, opened.sources, device)
    return opened.model.to(device).eval()
