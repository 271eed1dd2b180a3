"""Which of transformers' classes a folder's config asks for."""

from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedModel,
)

from .. import _compat

_FIRST_WITH_ITS_CLASS = 3  # a checkpoint of an earlier version holds what AutoModelForCausalLM made of its source


def _named(config: Any) -> Any:
    for name in getattr(config, "architectures", None) or ():
        kind = getattr(transformers, name, None) if isinstance(name, str) else None
        if isinstance(kind, type) and issubclass(kind, PreTrainedModel) and kind.config_class is type(config):
            return kind
    return None


def model_class(config: Any, trust_remote_code: bool) -> Any:
    """The one that it names, or else an auto class."""
    own_code = (getattr(config, "auto_map", None) or {}) if trust_remote_code else {}
    autos = AutoModelForImageTextToText, AutoModelForCausalLM, AutoModel
    if brought := [auto for auto in autos if auto.__name__ in own_code]:
        return brought[0]
    description = getattr(config, "quantization_config", None) or {}
    is_old = description.get("format_version") in range(_FIRST_WITH_ITS_CLASS) and description["quant_method"] == "qkit"
    if type(config) in MODEL_FOR_CAUSAL_LM_MAPPING and is_old:
        return AutoModelForCausalLM
    if kind := _named(config):
        return kind
    if type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and not config.architectures:
        return AutoModelForImageTextToText
    if type(config) in MODEL_FOR_CAUSAL_LM_MAPPING:
        return AutoModelForCausalLM
    return AutoModelForImageTextToText if type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING else AutoModel


def built(config: Any, dtype: torch.dtype, trust_remote_code: bool) -> Any:
    if issubclass(kind := model_class(config, trust_remote_code), PreTrainedModel):
        return _compat.from_config(kind, config, dtype)
    return kind.from_config(config, dtype=dtype, trust_remote_code=trust_remote_code)


def check_causal(folder: Path, config: Any, trust_remote_code: bool, verb: str) -> None:
    """For the commands that feed a model text, and read the next token."""
    kind = model_class(config, trust_remote_code)
    if config.is_encoder_decoder or not (
        kind.can_generate() if issubclass(kind, PreTrainedModel) else kind is not AutoModel
    ):
        advice = ': in Python, give `from_pretrained` the quantization_config QkitConfig("nf4")' * (verb == "quantize")
        raise ValueError(
            f"{folder} must hold a causal language model for `qkit {verb}`, got a {kind.__name__} of type "
            f"{config.model_type!r}{advice}"
        )
