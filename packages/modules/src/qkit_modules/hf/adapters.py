"""PEFT's adapters: loaded into a model, or merged into its tensors as those are read."""

import math
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers.utils import is_peft_available

from .._memory import lack_of_memory
from .folder import ADAPTER, ADAPTER_WEIGHTS, first_line
from .opened import Opened
from .tensor_files import LazyTensors, TensorFiles

_WRAPPING = re.compile(r"\.(base_layer|token_adapter|modules_to_save\.default)(?=\.|$)")


def adapter_files(folder: Path) -> TensorFiles:
    """Without PEFT, transformers would pass over the adapter in silence."""
    if not is_peft_available():
        raise ValueError(f"{folder} holds an adapter, which is part of the model: install peft, or move {ADAPTER} away")
    if not (folder / ADAPTER_WEIGHTS).is_file():
        raise ValueError(
            f"{folder} has an {ADAPTER}, so it must have {ADAPTER_WEIGHTS}; pickled weights are never opened"
        )
    return TensorFiles([folder / ADAPTER_WEIGHTS])


def attach(model: Any, folder: Path) -> None:
    """Refuses an adapter for another model, of which transformers would load what it can."""
    # transformers would not find DoRA's magnitudes under the key that PEFT gives them.
    tensors = {re.sub("lora_magnitude_vector$", r"\g<0>.weight", key): t for key, t in adapter_files(folder).items()}
    for name, tensor in tensors.items():
        if not tensor.isfinite().all():
            raise ValueError(f"adapter {folder} must be finite, but {name} holds NaN or infinity")
    if getattr(model, "peft_config", None):
        raise ValueError(f"adapter {folder} cannot be added, since the model's own folder has one already")
    try:
        found = model.load_adapter(str(folder), adapter_state_dict=tensors, ignore_mismatched_sizes=True)
    except Exception as error:  # PEFT may raise anything about a config
        if lack_of_memory(error):
            raise
        raise ValueError(f"adapter {folder} does not fit this model: {first_line(error)}") from error
    state, wrong = model.state_dict(keep_vars=True), {key[0]: "has another shape" for key in found.mismatched_keys}
    for name in found.missing_keys:  # transformers 5.17 does not find those of `modules_to_save`
        given = tensors.get(f"base_model.model.{_WRAPPING.sub('', name)}")
        if given is not None and given.shape == state[name].shape:
            state[name].data = given.to(state[name])
        else:
            wrong[name] = "is missing" if given is None else "has another shape"
    names = {_WRAPPING.sub("", name) for name in state}
    wrong |= {key: "has no place in it" for key in found.unexpected_keys if _WRAPPING.sub("", key) not in names}
    if wrong:
        raise ValueError(f"adapter {folder} does not fit this model: {min(wrong)} {wrong[min(wrong)]}")


def _absent(like: Tensor) -> nn.Parameter:
    return nn.Parameter(torch.full((), math.nan).expand(like.shape), requires_grad=False)


class Merged(LazyTensors):
    """A dense model's tensors under its own names. PEFT merges each in float32, and it is then rounded once.

    Args:
        twin: Another model like `opened.model`, with no weights. It takes the adapter.
    """

    def __init__(self, opened: Opened, twin: Any, folder: Path) -> None:
        adapter_files(folder)
        from peft.tuners.tuners_utils import BaseTunerLayer

        for module in twin.modules():
            module._parameters.update({key: _absent(p) for key, p in module.named_parameters(recurse=False)})
        attach(twin, folder)
        self.opened, self.layers = opened, dict[str, list[Any]]()
        for name, module in twin.named_modules():
            if isinstance(module, BaseTunerLayer):
                self.layers.setdefault(_WRAPPING.sub("", name), []).append(module)
        # Whole tensors that the adapter brings, such as those of `modules_to_save`.
        brought = {_WRAPPING.sub("", name): p.data for name, p in twin.named_parameters() if not p.flatten()[0].isnan()}
        self.brought = {name: tensor for name, tensor in brought.items() if name in opened.sources}
        changed = {
            source
            for name, source in opened.sources.items()
            if name in self.brought or name.rpartition(".")[0] in self.layers
        }
        shapes = opened.stored.shapes  # tied tensors are listed apart where they may come to differ
        self.shapes = {name: shapes[own] for name, own in opened.sources.items() if name == own or own in changed}

    def _plain(self, name: str) -> Tensor:
        return self.brought[name].clone() if name in self.brought else self.opened.stored[self.opened.sources[name]]

    @torch.no_grad()
    def __getitem__(self, name: str) -> Tensor:
        owner, _, key = name.rpartition(".")
        layers = [each for each in self.layers.get(owner, ()) if getattr(each, "parameter_name", key) == key]
        if not layers:
            return self._plain(name).to(self.shapes[name].dtype)
        base = layers[0].get_base_layer()
        empty = dict(base.named_parameters(recurse=False))
        for each in [key] if hasattr(layers[0], "parameter_name") else empty:
            setattr(base, each, nn.Parameter(self._plain(f"{owner}.{each}").float(), requires_grad=False))
        for layer in layers:
            layer.merge()
            layer.merged_adapters.clear()
        merged = getattr(base, key).data.to(self.shapes[name].dtype).contiguous()
        base._parameters.update(empty)
        return merged
