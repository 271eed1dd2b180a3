"""Experts that a model computes in a way of its own: they are stored packed, and decoded as they are used."""

import functools
from collections.abc import Mapping
from typing import Any, cast

from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ..formats import QuantizedWeight, WeightFormat
from .packed import PackedModule

PACKED = "packed_"  # before the name of each stack, so that the name itself can give the decoded one


class _Decoding:
    """Stands for a dense stack. One expert of it costs only that expert's decoding."""

    _is_hf_initialized = True  # or transformers would fill it with random numbers

    def __init__(self, format: WeightFormat, tensors: Mapping[str, Tensor], like: Tensor) -> None:
        self.format, self.tensors, self.like = format, tensors, like
        self.shape, self.dtype, self.device = like.shape, like.dtype, tensors["weight"].device

    def whole(self) -> Tensor:
        return self.format.dequantize(self.tensors).to(self.dtype).reshape(self.shape)

    def view(self, *shape: Any) -> "_Decoding":
        return _Decoding(self.format, self.tensors, self.like.view(*shape))

    def __getitem__(self, index: Any) -> Tensor:
        is_one = isinstance(index, int) or (isinstance(index, Tensor) and not index.dim())
        if not is_one or self.shape[1:] != self.format.shape:
            return self.whole()[index]
        single, stacked = self.format.stored(), self.format.stored_stack(self.shape[0])
        own = {
            key: t if stacked[key].shape == single[key].shape else t.reshape(self.shape[0], *single[key].shape)[index]
            for key, t in self.tensors.items()
        }
        return self.format.dequantize(own).to(self.dtype)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.whole(), name)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(cls, cls.whole, (args, kwargs or {}))
        return func(*args, **kwargs)


class DecodedOnUse(PackedModule):
    """It is mixed into the module's own class, whose code then reads each stack under its old name."""

    num_experts: int
    _likes: dict[str, Tensor]  # on the meta device

    def __getattr__(self, name: str) -> Any:
        if name in vars(self).get("_likes", ()):
            return _Decoding(self.parts[PACKED + name].format, self.tensors(PACKED + name), self._likes[name])
        return super().__getattr__(name)

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        self._likes = {name: like.to(fn(like.new_empty(0, device="cpu")).dtype) for name, like in self._likes.items()}
        return super()._apply(fn, recurse)

    def arrange(self) -> None:
        """The stored order stays, in which each expert's tensors lie apart."""


@functools.cache
def _mixed_into(kind: type) -> Any:
    return type(f"Packed{kind.__name__}", (DecodedOnUse, kind), {})


def decoded_on_use(module: nn.Module, stacks: Mapping[str, QuantizedWeight], experts: int) -> DecodedOnUse:
    """A copy of `module` with these parts in place of their parameters."""
    packed = object.__new__(_mixed_into(cast(Any, type(module))))
    vars(packed).update(vars(module) | {key: getattr(module, key).copy() for key in ("_parameters", "_buffers")})
    vars(packed).pop("forward", None)  # which would run the dense module
    packed.parts, packed.num_experts, packed._likes = {}, experts, {}
    for part, weight in stacks.items():
        name = part.removeprefix(PACKED)
        packed._likes[name] = packed._parameters.pop(name).detach().to("meta")
        packed._hold(part, weight.format, weight.tensors, None, experts)
    return packed
