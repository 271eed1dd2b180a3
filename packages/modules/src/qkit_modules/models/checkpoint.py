"""The checkpoint format: what its config says, and writing it whole or not at all. docs/checkpoints.md describes it."""

import copy
import json
import os
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers.dynamic_module_utils import custom_object_save

from ..formats import WeightFormat, format_named
from ..layers import QuantizedLinear
from .source import WEIGHTS, first_line

METHOD, VERSION = "qkit", 1
_REPORT = "qkit_report.json"


def describe(model: nn.Module) -> dict[str, Any]:
    """The `quantization_config` of a model with quantized layers."""
    groups: dict[WeightFormat, list[str]] = {}
    for name, module in model.named_modules():
        if isinstance(module, QuantizedLinear):
            groups.setdefault(module.format, []).append(name)
    listed = [{"format": form.name, "settings": form.to_dict(), "layers": names} for form, names in groups.items()]
    return {"quant_method": METHOD, "format_version": VERSION, "groups": listed}


def formats_in(description: Mapping[str, Any]) -> dict[str, WeightFormat]:
    """Each quantized layer's format, from a `quantization_config`."""
    if description.get("quant_method") != METHOD:
        raise ValueError(f"quant_method must be {METHOD!r}, got {description.get('quant_method')!r}")
    if description.get("format_version") != VERSION:
        raise ValueError(
            f"format_version must be {VERSION}, got {description.get('format_version')!r}: a newer qkit may read it"
        )
    formats: dict[str, WeightFormat] = {}
    try:
        for group in description["groups"]:
            formats |= dict.fromkeys(group["layers"], format_named(group["format"]).from_dict(group["settings"]))
    except (KeyError, TypeError) as error:
        raise ValueError(f"its quantization_config is malformed ({type(error).__name__}: {error})") from error
    return formats


def tied_names(model: nn.Module) -> list[list[str]]:
    """The names in the state dict, grouped by the tensor that they share."""
    groups: dict[int, list[str]] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        groups.setdefault(id(tensor), []).append(name)
    return list(groups.values())


def tensors_to_store(model: Any, source: Mapping[str, Tensor], dtypes: Mapping[str, torch.dtype]) -> dict[str, Tensor]:
    """Each tensor once, the dense ones as the source stored them.

    `dtypes` are those of the model as transformers loaded it, and serve for tensors that it renamed.
    """
    state, stored = model.state_dict(), {}
    packed = {
        f"{name}.{key}"
        for name, module in model.named_modules()
        if isinstance(module, QuantizedLinear)
        for key in module.tensors() | module.format.constants()
    }
    for name, *_ in tied_names(model):
        tensor = state[name].cpu()
        if name not in packed:
            tensor = tensor.to(dtypes[name])
            original = source.get(name, source.get(name.removeprefix(f"{model.base_model_prefix}.")))
            if original is not None and torch.equal(original.to(tensor.dtype), tensor):
                tensor = original
        stored[name] = tensor.contiguous()
    return stored


def _contents(folder: Path) -> set[str]:
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*")}


def _own_files(folder: Path) -> set[str] | None:
    """What qkit wrote into `folder`, or None if it wrote nothing there."""
    try:
        return set(json.loads((folder / _REPORT).read_bytes())["files"])
    except (OSError, ValueError, KeyError, TypeError):
        return None


def check_destination(folder: Path, overwrite: bool) -> None:
    """Raise unless a checkpoint can be put at `folder` without loss."""
    if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        if (own := _own_files(folder)) is None:
            raise ValueError(f"output {folder} exists and is not a qkit checkpoint, so it is never replaced")
        if foreign := sorted(_contents(folder) - own):
            raise ValueError(f"output {folder} holds {foreign[0]}, which qkit did not write, so it is never replaced")
        if not overwrite:
            raise ValueError(f"output {folder} exists: choose another, or replace it with --overwrite")
    if folder == Path.cwd() or folder.is_mount():
        raise ValueError(f"output {folder} is the current folder or a mount point: name a folder inside it")
    try:
        os.rmdir(tempfile.mkdtemp(dir=next(parent for parent in folder.parents if parent.exists())))
    except OSError as error:
        raise ValueError(f"output {folder} cannot be written: {error.strerror}") from error


def _write(folder: Path, model: Any, tokenizer: Any, tensors: dict[str, Tensor], report: Mapping[str, Any]) -> None:
    config = copy.deepcopy(model.config)
    config.quantization_config = describe(model)
    if model._auto_class is not None:  # the model's class came with its folder
        custom_object_save(model, folder, config=config)
    config.save_pretrained(folder)
    # Not `save_pretrained`, which refuses harmless settings that many published models have.
    model.generation_config.to_json_file(folder / "generation_config.json")
    tokenizer.save_pretrained(folder)
    save_file(tensors, folder / WEIGHTS, metadata={"format": "pt"})
    shutil.copymode(folder / "config.json", folder / WEIGHTS)  # safetensors makes it readable by its owner alone
    files = sorted({*_contents(folder), _REPORT})
    (folder / _REPORT).write_text(json.dumps({**report, "files": files}, indent=1), "utf-8")
    for path in folder.iterdir():
        if path.is_file():
            with path.open("rb+") as file:
                os.fsync(file.fileno())


def save(
    folder: Path, model: Any, tokenizer: Any, tensors: dict[str, Tensor], report: Mapping[str, Any], overwrite: bool
) -> None:
    """Writes beside `folder`, then renames."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    staging = Path(tempfile.mkdtemp(prefix=f".{folder.name[:32]}.", dir=folder.parent))
    new = staging / "new"
    try:
        new.mkdir()
        _write(new, model, tokenizer, tensors, report)
    except BaseException as error:
        shutil.rmtree(staging)
        if isinstance(error, SafetensorError):
            raise OSError(f"cannot write {folder}: {first_line(error)}") from error
        raise
    try:
        check_destination(folder, overwrite)  # again: the work may have taken hours
        if folder.exists():
            folder.rename(staging / "old")
        new.rename(folder)
    except (OSError, ValueError) as error:
        raise ValueError(f"{error}; the finished checkpoint is in {new}") from error
    shutil.rmtree(staging)
