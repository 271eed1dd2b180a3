"""Finds a model, on disk or on the Hub, and reads its files. Never unpickles, and runs its code only if asked."""

import contextlib
import glob
import json
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download, try_to_load_from_cache
from huggingface_hub.errors import GatedRepoError, LocalEntryNotFoundError
from transformers import AutoConfig, AutoTokenizer, GenerationConfig

from .. import _compat

INDEX = "model.safetensors.index.json"
ADAPTER, _GPTQ_SETTINGS = "adapter_config.json", "quantize_config.json"
# Globs for what belongs with a model's weights. They ignore case, as people's spellings do.
TOKENIZER_FILES = (
    *(
        "tokenizer*",
        "vocab*",
        "merges.txt",
        "tekken*.json",
        "*.model",
        "*.spm",
        "*.tiktoken",
        "special_tokens_map.json",
    ),
    *("added_tokens.json", "chat_template*", "additional_chat_templates/*"),
)
OTHER_FILES = (
    *("*licen[cs]e*", "copying*", "notice*", "*policy*.md", "*policy*.txt", "readme.md"),
    *("*processor*.json", "generation_config.json"),
)
_WEIGHT_SUFFIXES = ".safetensors", ".bin", ".pt", ".pth", ".gguf"
WEIGHTS, ADAPTER_WEIGHTS = "model.safetensors", "adapter_model.safetensors"


def first_line(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0]


def usable_path(name: str, given: str | Path, resolve: bool = False) -> Path:
    """It need not exist. safetensors and tokenizers open only paths that are UTF-8."""
    path = Path(os.path.expanduser(given))
    try:
        with contextlib.suppress(FileNotFoundError):
            path.stat()
        path = path.resolve() if resolve else path
        str(path).encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"{name} must be a path in UTF-8, got {os.fsencode(path)!r}") from error
    except OSError as error:
        raise ValueError(f"{name} {str(given)!r} cannot be used: {error.strerror}") from error
    return path


def _in_any_case(pattern: str) -> str:
    def both(found: re.Match[str]) -> str:
        letters = found[0].strip("[]")
        return f"[{letters}{letters.upper()}]"

    return re.sub(r"\[[a-z]+\]|[a-z]", both, pattern)


def _download(role: str, name: str, patterns: Sequence[str], **options: Any) -> Path:
    try:
        return Path(snapshot_download(name, allow_patterns=list(patterns), **options))
    except GatedRepoError as error:
        advice = "accept its terms on its page, and log in with `hf auth login` or HF_TOKEN"
        raise ValueError(f"{role} {name!r} is gated on the Hugging Face Hub: {advice}") from error
    except Exception as error:  # the Hub's client raises its HTTP library's errors as well as its own
        if getattr(error, "errno", None):
            raise
        # With no network, a cache that transformers filled lacks files that we would only copy.
        for file in ("config.json", "tokenizer_config.json") if isinstance(error, LocalEntryNotFoundError) else ():
            if isinstance(cached := try_to_load_from_cache(name, file, revision=options.get("revision")), str):
                return Path(cached).parent
        cause = " ".join(str(error).split()) or type(error).__name__
        raise ValueError(
            f"{role} {name!r} is neither a folder nor a model that the Hugging Face Hub gave us ({cause})"
        ) from error


def settings_folder(path_or_id: str, trust_remote_code: bool, role: str = "tokenizer") -> Path:
    """A folder with all of a model but, if it comes from the Hub, its weights."""
    if (folder := usable_path(role, path_or_id)).exists():
        return folder
    wanted = (
        "config.json",
        ADAPTER,
        _GPTQ_SETTINGS,
        INDEX,
        *map(_in_any_case, (*TOKENIZER_FILES, *OTHER_FILES)),
        *["*.py"] * trust_remote_code,
    )
    elsewhere = "[!a]*/*", "?[!d]*/*"  # every folder but that of the chat templates
    return _download(role, path_or_id, wanted, ignore_patterns=[*elsewhere, *(f"*{each}" for each in _WEIGHT_SUFFIXES)])


def model_folder(path_or_id: str, trust_remote_code: bool = False) -> Path:
    folder = settings_folder(path_or_id, trust_remote_code, "model")
    if not (folder / "config.json").is_file():
        alone = ": an adapter alone is no model" if (folder / ADAPTER).is_file() else ""
        raise ValueError(f"model {path_or_id!r} must be a folder with a config.json{alone}")
    if not usable_path("model", path_or_id).exists():
        wanted = *(_shard_names(folder) if (folder / INDEX).is_file() else ()), WEIGHTS, ADAPTER_WEIGHTS
        _download("model", path_or_id, [glob.escape(name) for name in wanted], revision=folder.name)  # the same commit
    return folder


def read_files(folder: Path, patterns: Iterable[str]) -> dict[str, bytes]:
    """The small files that match, by their names within the folder."""
    found = sorted({path for pattern in patterns for path in folder.glob(_in_any_case(pattern))})
    wanted = [path for path in found if path.is_file() and path.suffix not in _WEIGHT_SUFFIXES and path.name[0] != "."]
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in wanted}


def has_adapter(folder: Path) -> bool:
    """An adapter in a model's own folder is part of that model, as it is for `from_pretrained`."""
    return (folder / ADAPTER).exists()


def adapter_folder(path_or_id: str) -> Path:
    folder = settings_folder(path_or_id, False, "adapter")
    if not has_adapter(folder):
        raise ValueError(f"adapter {path_or_id!r} must be a folder with an {ADAPTER}")
    if not usable_path("adapter", path_or_id).exists():
        _download("adapter", path_or_id, [ADAPTER_WEIGHTS], revision=folder.name)
    return folder


def tokenizer_folder(model: Path, adapter: Path | None, given: str | None, trust_remote_code: bool) -> Path:
    """The one that is given, or else the adapter's if it has a tokenizer, since training may change the template."""
    if given is not None:
        return settings_folder(given, trust_remote_code)
    return adapter if adapter and (adapter / "tokenizer_config.json").is_file() else model


def refuse_adapter(folder: Path, verb: str, merged: Path | None = None) -> None:
    """Unless it is the one that is to be `merged`."""
    if has_adapter(folder) and not (merged and merged.samefile(folder)):
        raise ValueError(
            f"{folder} holds an adapter, which is part of the model but which `qkit {verb}` cannot keep: merge it by "
            f"giving that folder as --adapter, or move {ADAPTER} away to {verb} the base model"
        )


def _gptq_settings(folder: Path) -> dict[str, Any] | None:
    """AutoGPTQ kept them in a file of their own."""
    if not (folder / _GPTQ_SETTINGS).is_file():
        return None
    try:
        return {"quant_method": "gptq", **json.loads((folder / _GPTQ_SETTINGS).read_bytes())}
    except (ValueError, TypeError) as error:
        raise ValueError(f"{folder / _GPTQ_SETTINGS} must be a JSON object: {first_line(error)}") from error


def read_config(folder: Path, trust_remote_code: bool) -> Any:
    try:
        config: Any = AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
    except Exception as error:  # a config class may raise anything about its fields
        if "trust_remote_code" in str(error):
            raise ValueError(
                f"{folder} needs its own Python code to run: allow that with --trust-remote-code"
            ) from error
        raise ValueError(f"cannot read {folder / 'config.json'}: {first_line(error)}") from error
    text = config.get_text_config(decoder=True)
    if not is_quantized(config) and (found := vars(text).pop("quantization_config", None) or _gptq_settings(folder)):
        config.quantization_config = found
    if not trust_remote_code:
        _compat.forget_hub_kernels(config)
    return config


def read_tokenizer(folder: Path, trust_remote_code: bool) -> Any:
    missing = f"{folder} must have tokenizer files, and has none: name a model that has them with --tokenizer"
    try:
        tokenizer: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
    except Exception as error:  # the tokenizers library raises plain Exceptions
        unreadable = f"cannot read the tokenizer in {folder}: {first_line(error)}"
        raise ValueError(unreadable if read_files(folder, TOKENIZER_FILES) else missing) from error
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # transformers makes an empty one if the files are missing
        raise ValueError(missing)
    return tokenizer


def read_generation_config(folder: Path) -> Any:
    """Older models keep these settings in config.json, from which a config object drops them."""
    if (folder / "generation_config.json").is_file():
        return GenerationConfig.from_pretrained(folder)
    return GenerationConfig.from_model_config(json.loads((folder / "config.json").read_bytes()))


def _shard_names(folder: Path) -> list[str]:
    try:
        names = sorted(set(json.loads((folder / INDEX).read_bytes())["weight_map"].values()))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{folder / INDEX} must be JSON with a weight_map of file names") from error
    for name in names:
        if not isinstance(name, str) or Path(name).is_absolute() or ".." in Path(name).parts:
            raise ValueError(f"{folder / INDEX} must name files in its own folder, got {name!r}")
    return names


def weight_files(folder: Path) -> list[Path]:
    if (folder / WEIGHTS).is_file():
        return [folder / WEIGHTS]
    if not (folder / INDEX).is_file():
        raise ValueError(f"{folder} must have {WEIGHTS} or {INDEX}; pickled weights are never opened")
    paths = [folder / name for name in _shard_names(folder)]
    if absent := [path for path in paths if not path.is_file()]:
        raise ValueError(f"{absent[0]} is missing, though {INDEX} names it")
    return paths


def quant_method(config: Any) -> str | None:
    """None for a dense model, and for QTIP's."""
    method = (getattr(config, "quantization_config", None) or {}).get("quant_method")
    return None if method is None else str(method)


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
