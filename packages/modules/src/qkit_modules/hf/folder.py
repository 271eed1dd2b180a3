"""Finds a model, on disk or on the Hub, and reads its files. Never unpickles, and runs its code only if asked."""

import json
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers import AutoConfig, AutoTokenizer

from .. import _compat

INDEX = "model.safetensors.index.json"
WEIGHTS = "model.safetensors"


def first_line(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0]


def model_folder(path_or_id: str, trust_remote_code: bool = False) -> Path:
    folder = Path(path_or_id).expanduser()
    if not folder.exists():
        wanted = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "model*.safetensors"]
        wanted += ["*.py"] if trust_remote_code else []
        try:
            folder = Path(snapshot_download(path_or_id, allow_patterns=wanted, ignore_patterns=["*/*"]))
        except Exception as error:  # the Hub's client raises its HTTP library's errors as well as its own
            raise ValueError(
                f"model {path_or_id!r} is neither a folder nor a model that the Hugging Face Hub gave us "
                f"({first_line(error)})"
            ) from error
    if not (folder / "config.json").is_file():
        raise ValueError(f"model {path_or_id!r} must be a folder with a config.json")
    return folder


def read_config(folder: Path, trust_remote_code: bool) -> Any:
    try:
        config: Any = AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
    except Exception as error:  # a config class may raise anything about its fields
        if "trust_remote_code" in str(error):
            raise ValueError(
                f"{folder} needs its own Python code to run: allow that with --trust-remote-code"
            ) from error
        raise ValueError(f"cannot read {folder / 'config.json'}: {first_line(error)}") from error
    if not trust_remote_code:
        _compat.forget_hub_kernels(config)
    return config


def read_tokenizer(folder: Path, trust_remote_code: bool) -> Any:
    try:
        tokenizer: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
    except Exception as error:  # the tokenizers library raises plain Exceptions
        raise ValueError(f"cannot read the tokenizer in {folder}: {first_line(error)}") from error
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # transformers makes an empty one if the files are missing
        raise ValueError(f"{folder} must have tokenizer files, and has none")
    return tokenizer


def weight_files(folder: Path) -> list[Path]:
    if (folder / WEIGHTS).is_file():
        return [folder / WEIGHTS]
    if not (folder / INDEX).is_file():
        raise ValueError(f"{folder} must have {WEIGHTS} or {INDEX}; pickled weights are never opened")
    try:
        names = sorted(set(json.loads((folder / INDEX).read_bytes())["weight_map"].values()))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{folder / INDEX} must be JSON with a weight_map of file names") from error
    for name in names:
        if not isinstance(name, str) or Path(name).name != name or not (folder / name).is_file():
            raise ValueError(f"{folder / INDEX} must name files in its own folder, got {name!r}")
    return [folder / name for name in names]


def read_file(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Its tensors, mapped from disk, and its metadata."""
    try:
        with safe_open(path, "pt") as file:
            return {name: file.get_tensor(name) for name in file.keys()}, file.metadata() or {}  # noqa: SIM118
    except SafetensorError as error:
        raise ValueError(f"{path} is damaged or cut short: {first_line(error)}") from error


def read_tensors(folder: Path) -> dict[str, Tensor]:
    """Every stored tensor, mapped from disk."""
    return {name: tensor for path in weight_files(folder) for name, tensor in read_file(path)[0].items()}


def is_quantized(config: Any) -> bool:
    return bool(getattr(config, "quantization_config", None) or getattr(config, "quip_params", None))


def checked_device(name: torch.device | str) -> torch.device:
    try:
        probe = torch.zeros(1, device=name)
        probe.item()
        return probe.device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ValueError(
            f"device must be one that this machine has, got {str(name)!r} ({first_line(error)})"
        ) from error
