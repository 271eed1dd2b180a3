"""Registers qkit with transformers, so that `from_pretrained` and `save_pretrained` work.

This is imported from within transformers' own import, so it must not import transformers' models until it is used.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from ... import _compat
from ...checkpoints.description import METHOD, describe, formats_in, ties_head
from ...formats import WeightFormat
from ...layers import PackedModule, has_tied_head
from ...quantize.recipe import DEFAULT_FORMAT, Recipe

_TEXT_PART = r"language_model\."


@register_quantization_config(METHOD)
class QkitConfig(QuantizationConfigMixin):
    """How to quantize a model. The arguments are the options of `qkit quantize`, and the keys of its recipe file.

    Args:
        bits: By default 4, or the one width that the format has.
        effort: "fast" or "best"; by default "fast" on a CPU and "best" on a GPU.
        code: For trellis layers, "bytesum" (the default) or "lattice".
        include, exclude: Patterns for the only layers to quantize, and for those to leave dense.
        embedding_bits, head_bits: A width from 1 to 8, or "auto" for the one that the command would choose. By default,
            and with 16, they stay dense. One width serves both if they are tied.
        layers: Rules, each a dict with `match` and any of `format`, `bits`, `effort`, `code` and `skip`.

    A quantized model's config is one of these too, but lists its layers under `groups`, as a checkpoint does.
    """

    def __init__(
        self,
        format: str = DEFAULT_FORMAT,
        bits: float | None = None,
        *,
        effort: str | None = None,
        include: str | Sequence[str] = (),
        exclude: str | Sequence[str] = (),
        layers: Sequence[Mapping[str, Any]] = (),
        code: str | None = None,
        embedding_bits: int | str | None = None,
        head_bits: int | str | None = None,
    ) -> None:
        self.quant_method = METHOD  # type: ignore[assignment]
        self.format, self.bits, self.effort, self.code = format, bits, effort, code
        self.include, self.exclude, self.layers = include, exclude, layers
        self.embedding_bits, self.head_bits = embedding_bits, head_bits
        self.recipe("fast")  # refuses bad settings now

    def recipe(self, usual_effort: str) -> Recipe:
        settings = {key: value for key, value in vars(self).items() if key != "quant_method" and value is not None}
        if "format_version" in settings:
            raise ValueError("config must say how to quantize, but is that of a model that already has been")
        return Recipe.from_dict({"effort": usual_effort} | settings)

    @classmethod
    def from_dict(cls, config_dict: Any, return_unused_kwargs: bool = False, **kwargs: Any) -> Any:
        if "format_version" in config_dict:
            formats_in(config_dict)
            config = cls.__new__(cls)
            vars(config).update(config_dict)
        else:
            config = cls(**{key: value for key, value in config_dict.items() if key != "quant_method"})
        return (config, kwargs) if return_unused_kwargs else config


def _under_its_names(model: Any, formats: dict[str, WeightFormat]) -> dict[str, WeightFormat]:
    """A checkpoint may be opened with another head, or with none, and its layers then have another prefix."""
    from ...hf.experts import parameter_name

    if model.can_generate():
        return formats
    known, prefix = dict(model.named_modules()).keys() | model.state_dict().keys(), f"{model.base_model_prefix}."
    renamed = {}
    for name, format in formats.items():
        found = [each for each in (name, name.removeprefix(prefix), prefix + name) if parameter_name(each) in known]
        if found or "." in name:  # what is left is the other head
            renamed[(found or [name])[0]] = format
    return renamed


def _is_text_part(model: Any, keys: Iterable[str]) -> bool:
    """Whether it is what AutoModelForCausalLM makes of some models that have a vision tower."""
    stored, own = (any(re.search(_TEXT_PART, key) for key in each) for each in (keys, model.state_dict()))
    return model.can_generate() and stored and not own


@register_quantizer(METHOD)
class QkitQuantizer(HfQuantizer):
    """Loads a checkpoint straight into packed layers. A dense model is loaded first, and then quantized."""

    quantization_config: QkitConfig
    is_text_part = False

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        """Refuses what `load` does. transformers would only warn of a missing tensor, and looks at no values."""
        from ...hf.opened import Opened
        from ...hf.stored import Stored, check_not_quantized
        from ...hf.swap import swap_in_empty
        from ...hf.tensor_files import TensorFiles

        paths = [Path(path) for path in kwargs.get("checkpoint_files") or () if str(path).endswith(".safetensors")]
        files = TensorFiles(paths)
        if not self.pre_quantized:
            check_not_quantized(files.shapes, model.state_dict())
            return model
        description = self.quantization_config.to_dict()
        formats, self.is_text_part = formats_in(description), _is_text_part(model, files)
        if self.is_text_part:
            inner = [name for name in formats if re.search(_TEXT_PART, name) or "." not in name]
            formats = {re.sub(_TEXT_PART, "", name): formats[name] for name in inner}
        swap_in_empty(model, _under_its_names(model, formats), ties_head(description))
        if paths:
            stored = Stored(model, files, converts=False, rules=self.update_weight_conversions([]))
            Opened(model, stored, strict=not self.is_text_part, ties=model.all_tied_weights_keys).check_all()
        return model

    def get_state_dict_and_metadata(self, model: Any) -> tuple[None, dict[str, str]]:
        """For `save_pretrained`, which gives every shard this metadata."""
        from ...hf.tensor_files import CHECKSUMS, checksum

        if getattr(model, "peft_config", None):  # only the adapter is saved, in PEFT's format
            return None, {}
        checksums = []
        for name, tensor in model.state_dict().items():
            if type(tensor) is not torch.Tensor:  # it is spread over processes, and transformers gathers it later
                return None, {}
            checksums.append(checksum(name, _compat.part(_compat.OFFLOADED)(model, name) if tensor.is_meta else tensor))
        return None, {CHECKSUMS: "".join(sorted(checksums))}

    def update_weight_conversions(self, weight_conversions: Any, *_: Any, **__: Any) -> Any:
        from transformers.core_model_loading import WeightRenaming

        if not self.pre_quantized:
            return weight_conversions
        return [WeightRenaming(_TEXT_PART, "")] if self.is_text_part else []  # a checkpoint has its model's own names

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        from ...quantize.in_memory import quantize_in_place

        if not self.pre_quantized:
            del model.config.quantization_config
            quantize_in_place(model, self.quantization_config.recipe)
        for module in model.modules():
            if isinstance(module, PackedModule):
                module.arrange()
        return mark_quantized(model)

    def dequantize(self, model: Any, dtype: Any = None) -> Any:
        from ...hf.unpack import decode_layers

        if getattr(model, "peft_config", None):
            raise ValueError("model must have no adapter: call merge_and_unload() or unload() first")
        decode_layers(model, dtype or model.dtype)
        mark_dense(model)
        return model

    def is_serializable(self, *_: Any, **__: Any) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True

    @property
    def is_compileable(self) -> bool:
        return True


def mark_quantized(model: Any) -> Any:
    """Makes a model with packed layers what `from_pretrained` would have returned."""
    from ...hf.swap import packed_formats

    # An adapter's layer may stand round a packed one.
    formats = {name.replace(".base_layer", ""): format for name, format in packed_formats(model).items()}
    description = describe(formats, has_tied_head(model))
    vars(model.config).pop("quip_params", None)
    model.config.quantization_config = QkitConfig.from_dict(description)
    model.hf_quantizer = QkitQuantizer(model.config.quantization_config, pre_quantized=True)
    model.is_quantized, model.quantization_method = True, METHOD
    vars(model).update(_compat.QUANTIZED_MARKS)
    return model


def mark_dense(model: Any) -> None:
    """The inverse of `mark_quantized`."""
    for name in ("hf_quantizer", "is_quantized", "quantization_method", *_compat.QUANTIZED_MARKS):
        vars(model).pop(name, None)
    for config in (vars(module)["config"] for module in model.modules() if "config" in vars(module)):
        for name in ("quantization_config", "_is_quantized"):
            vars(config).pop(name, None)
