"""What a checkpoint holds beside its weights."""

import copy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from transformers.dynamic_module_utils import custom_object_save

from .. import _compat
from ..hf.folder import OTHER_FILES, TOKENIZER_FILES, read_files


def tokenizer_files(folder: Path, tokenizer: Any, trust_remote_code: bool) -> dict[str, bytes]:
    """As the source has them. `save_pretrained` would write only those that this tokenizer's class reads."""
    named = getattr(tokenizer, "vocab_files_names", {}).values()
    return read_files(folder, [*TOKENIZER_FILES, *named, *["*.py"] * trust_remote_code])


def other_files(folder: Path) -> dict[str, bytes]:
    """The source's licence, model card, processor and generation settings."""
    return read_files(folder, OTHER_FILES)


def write_settings(
    folder: Path, model: Any, files: Mapping[str, bytes], quantization: Mapping[str, Any] | None
) -> None:
    config = copy.deepcopy(model.config)
    for name in ("quantization_config", "quip_params"):
        vars(config).pop(name, None)
    config.architectures = [type(model).__name__]
    if quantization is not None:
        config.quantization_config = quantization
    if model.can_generate():  # not `save_pretrained`, which refuses harmless settings that many published models have
        model.generation_config.to_json_file(folder / "generation_config.json")
    for name, data in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(data)
    if _compat.brings_its_code(model):
        custom_object_save(model, folder, config=config)
    config.save_pretrained(folder)
