"""Lets `from_pretrained` open EXL3's folders. Like `quantizer`, it is imported from within transformers' own import."""

import re
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING, register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from ... import _compat

METHOD = "exl3"
_ITS_KEYS = r"\.(trellis|suh|svh|su|sv|mcg|mul1)$"


class Exl3Config(QuantizationConfigMixin):
    def __init__(self, **settings: Any) -> None:
        vars(self).update(settings, quant_method=METHOD)


class Exl3Quantizer(HfQuantizer):
    """transformers loads the dense tensors, and meanwhile the packed layers have none."""

    requires_calibration = True

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        """Refuses what `load` does, by opening the folder as that would."""
        from ...checkpoints.loading import open_model
        from ...hf.swap import packed_parts, set_tied

        folder, config = Path(kwargs["checkpoint_files"][0]).parent, _compat.with_plain_settings(model.config)
        with torch.device("cpu"):  # transformers has made it the meta device
            self.opened = open_model(folder, config, model.dtype, _compat.brings_its_code(model))
            self.opened.check_all()
        parts = packed_parts(self.opened.model)
        self.owners = {name.rpartition(".")[0] if part else name for name, (_, part) in parts.items()}
        if absent := self.owners - dict(model.named_modules()).keys():
            raise ValueError(f"{folder} must be opened as a {type(self.opened.model).__name__}, to have {min(absent)}")
        for name in self.owners:
            model.set_submodule(name, _Absent())
        if isinstance(model.get_output_embeddings(), _Absent):
            set_tied(model, False)
        _compat.expect_spare_tensors(model, [_ITS_KEYS, *(re.escape(f"{name}.bias") for name in self.owners)])
        self.places = kwargs.get("device_map") or {}
        return model

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        from ...checkpoints.loading import fill
        from .quantizer import mark_quantized

        for name in self.owners:
            places = [place for key, place in self.places.items() if f"{name}.".startswith(f"{key}.".lstrip("."))]
            module, device = self.opened.model.get_submodule(name), (places or [model.device])[-1]
            if device == "disk":
                raise ValueError(f"device_map must keep {name} in memory: save the model with qkit to offload it")
            fill(self.opened, list(module.state_dict(prefix=f"{name}.")), device)
            model.set_submodule(name, module.to(device).eval())
        del self.opened
        return mark_quantized(model)

    def is_serializable(self, *_: Any, **__: Any) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True


class _Absent(nn.Module):
    """Stands where a packed layer will."""


if METHOD not in AUTO_QUANTIZER_MAPPING:
    register_quantization_config(METHOD)(Exl3Config)
    register_quantizer(METHOD)(Exl3Quantizer)
