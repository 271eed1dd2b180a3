"""What every module that holds packed weights has to do: check them, move them, and save them."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from ..formats import WeightFormat


def mismatch(name: str, tensor: Tensor | None, expected: Tensor) -> str | None:
    """Why `tensor` cannot stand where `expected` does, if so. Any float dtype may stand for another."""
    if tensor is None:
        return f"{name} is missing"
    if tensor.shape != expected.shape:
        return f"{name} must have shape {list(expected.shape)}, got {list(tensor.shape)}"
    if not (tensor.is_floating_point() if expected.is_floating_point() else tensor.dtype == expected.dtype):
        return (
            f"{name} must be {'a float tensor' if expected.is_floating_point() else expected.dtype}, got {tensor.dtype}"
        )
    return None


def autocast(x: Tensor) -> Tensor:
    device = x.device.type
    if device != "meta" and x.dtype == torch.float32 and torch.is_autocast_enabled(device):
        return x.to(torch.get_autocast_dtype(device))
    return x


def attribute(part: str, key: str) -> str:
    """Where a module keeps a format's tensor. A named part's `weight` has the name that its dense weight had."""
    return key if not part else part if key == "weight" else f"{part}_{key}"


class Part(NamedTuple):
    format: WeightFormat
    attributes: dict[str, str]  # by the format's name for each tensor


class PackedModule(nn.Module):
    """Holds one or more packed weights. Float tensors that can train become parameters of its own, the rest buffers."""

    def __init__(self) -> None:
        nn.Module.__init__(self)  # a subclass may also be an nn.Linear, which would make a dense weight
        self.parts: dict[str, Part] = {}

    def _hold(
        self, part: str, format: WeightFormat, tensors: Mapping[str, Tensor], bias: Tensor | None, *experts: int
    ) -> None:
        expected, given = format.stored_stack(*experts) if experts else format.stored(), dict(tensors)
        self.parts[part] = Part(format, {key: attribute(part, key) for key in expected})
        if unknown := given.keys() - expected.keys():
            raise ValueError(f"tensors must be {', '.join(expected)}, got also {', '.join(sorted(unknown))}")
        if bias is None:
            self.register_parameter(attribute(part, "bias"), None)
        else:
            expected["bias"], given["bias"] = torch.empty(*experts, format.shape[0], device="meta"), bias
        for key, model in expected.items():
            name = attribute(part, key)
            if problem := mismatch(name, given.get(key), model):
                raise ValueError(problem)
            if model.is_floating_point() and key not in format.frozen:
                # Copied, so that training one layer cannot change another.
                self.register_parameter(name, nn.Parameter(given[key].detach().clone()))
            else:
                self.register_buffer(name, given[key].to(model.dtype))
        for key, constant in format.constants().items():
            self.register_buffer(attribute(part, key), constant.to(given["weight"].device))
        self.arrange()

    def tensors(self, part: str = "") -> dict[str, Tensor]:
        """The format's tensors as they are now."""
        buffers: Any = self._buffers  # `getattr` finds one only after two misses
        names = self.parts[part].attributes
        return {key: buffers[name] if name in buffers else getattr(self, name) for key, name in names.items()}

    def _rearranged(self, stored: bool) -> dict[str, Tensor]:
        """By attribute, the tensors that would change."""
        changed: dict[str, Tensor] = {}
        for part, (format, attributes) in self.parts.items():
            now = self.tensors(part)
            new = format.as_stored(now) if stored else format.arranged(now)
            changed |= {attributes[key]: tensor for key, tensor in new.items() if tensor is not now[key]}
        return changed

    def arrange(self) -> None:
        """Puts the tensors in the order that their device reads fastest. Moving and loading do this by themselves."""
        self._buffers.update(self._rearranged(stored=False))

    def restore_stored_order(self) -> None:
        """The inverse of `arrange`."""
        self._buffers.update(self._rearranged(stored=True))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        before = dict(self._buffers)
        super()._apply(fn, recurse)
        for name, old in before.items():
            if old is not None and (new := self._buffers[name]) is not None and new.dtype != old.dtype:
                self._buffers[name] = old.to(new.device)  # a change of dtype would corrupt it
        for name, constant in self.constants().items():  # which `to_empty` has lost
            self._buffers[name] = constant.to(getattr(self, name).device)
        self.arrange()
        return self

    def constants(self) -> dict[str, Tensor]:
        """By attribute, what its formats say that these buffers must hold."""
        return {
            attribute(part, key): constant
            for part, (format, _) in self.parts.items()
            for key, constant in format.constants().items()
        }

    def wrong_constants(self, state: Mapping[str, Tensor], prefix: str) -> list[str]:
        """Bits of another code or sharding can have the right shape, and would give wrong numbers in silence."""
        return [
            f"{prefix}{name} must be {constant.tolist()} for this layer's format, got {found.tolist()}"
            for name, constant in self.constants().items()
            if (found := state.get(prefix + name)) is not None
            and not found.is_meta
            and found.tolist() != constant.tolist()
        ]

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.update({prefix + name: tensor for name, tensor in self._rearranged(stored=True).items()})

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        if errors := self.wrong_constants(state_dict, prefix):
            rest[-1].extend(errors)
            return
        held, as_stored = dict(self._buffers), self._rearranged(stored=True)
        self._buffers.update(as_stored)
        super()._load_from_state_dict(state_dict, prefix, *rest)
        self.arrange()
        if not rest[0].get("assign_to_params_buffers"):  # a CUDA graph may know the old addresses
            for name in as_stored:
                if (old := held[name]) is not None:
                    self._buffers[name] = old.copy_(getattr(self, name))


def uncounted_weights(model: nn.Module) -> int:
    """How many more parameters the model would have if its packed layers were dense."""
    count = 0
    for module in model.modules():
        for format, attributes in module.parts.values() if isinstance(module, PackedModule) else ():
            added = *attributes.values(), "multiplier"  # an embedding has that
            count += math.prod(format.shape) * getattr(module, "num_experts", 1)
            count -= sum(p.numel() for name, p in module.named_parameters(recurse=False) if name in added)
    return count
