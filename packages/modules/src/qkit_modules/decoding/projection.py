"""Linear layers that read one input, as few products as their format allows."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..formats import Operands
from ..formats.dense import DenseFormat
from ..gating import gate
from ..layers import QuantizedLinear, TiedHead
from . import ops


class Logits(nn.Module):
    """Of transformers' router, without its choice. They are computed in the weight's dtype."""

    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        super().__init__()
        self.operands = weight, bias

    def forward(self, x: Tensor) -> Tensor:
        return ops.logits(x, *self.operands)


def _is_known(layer: nn.Module) -> bool:
    """Whether it computes its format's product, and no more."""
    return type(layer) is nn.Linear or (isinstance(layer, QuantizedLinear) and layer.is_plain)


def _operands(layer: Any) -> Operands:
    if isinstance(layer, QuantizedLinear):
        # A view keeps its base, and so its old memory, even once `_adjoined` has moved it.
        layer._buffers.update({name: t.data for name, t in layer._buffers.items() if t is not None and t._is_view()})
        return Operands(layer.format, layer.tensors(), layer.bias)
    return Operands(DenseFormat(*layer.weight.shape), {"weight": layer.weight}, layer.bias)


def native_operands(layer: Any) -> Operands | None:
    """Those of any layer that is only a product."""
    if type(layer) is Logits:
        return Operands(DenseFormat(*layer.operands[0].shape), {"weight": layer.operands[0]}, layer.operands[1])
    return _operands(layer) if _is_known(layer) or type(layer) is TiedHead else None


def _adjoined(tensors: Sequence[Tensor]) -> Tensor:
    """Their concatenation, in whose memory each lives from now on: the model keeps working, and nothing is held twice.

    Each gets a storage object of its own there. As views they would pass for tied weights, which savers refuse or drop.
    """
    whole, lengths = getattr(tensors[0].untyped_storage(), "qkit_whole", None), [len(tensor) for tensor in tensors]
    if whole is not None and len(whole) == sum(lengths):
        pairs = zip(tensors, whole.split(lengths), strict=True)
        if all(
            (t.data_ptr(), t.dtype, t.stride()) == (part.data_ptr(), part.dtype, part.stride()) for t, part in pairs
        ):
            return whole
    with torch.inference_mode(tensors[0].is_inference()), torch.no_grad():
        whole = torch.cat(list(tensors))
        for tensor, part in zip(tensors, whole.split(lengths), strict=True):
            start = part.storage_offset() * part.itemsize
            storage = whole.untyped_storage()[start : start + part.nbytes]
            tensor.data = part.new_empty(0).set_(storage, 0, part.shape)
    tensors[0].untyped_storage().qkit_whole = whole  # type: ignore[attr-defined]
    return whole


def _joined(parts: Sequence[Operands]) -> Operands | None:
    first, *others = parts
    if not others:
        return first
    if not (joint := first.format.joined([part.format for part in others])):
        return None
    (format, keys), each = joint, [{**part.tensors, "bias": part.bias} for part in parts]
    columns: dict[str, Any] = {key: [named[key] for named in each] for key in each[0]}
    for key, column in columns.items():
        if len({t is None or (t.dtype, t.is_inference()) for t in column}) > 1:
            return None
        if key not in (*keys, "bias") and not all(torch.equal(t, column[0]) for t in column):
            return None
    tensors = {key: _adjoined(column) if key in keys else column[0] for key, column in columns.items() if key != "bias"}
    return Operands(format, tensors, None if first.bias is None else _adjoined(columns["bias"]))


def dense_matrix(layer: Any, like: Tensor) -> Tensor:
    """[in_features, out_features] of a small layer with no bias, whatever its format, and with its adapter."""
    return layer(torch.eye(layer.in_features, dtype=like.dtype, device=like.device))


class Projection:
    """The layers' outputs side by side. A layer that is not known, such as one with an adapter, is simply called."""

    def __init__(self, *layers: nn.Module) -> None:
        self.layers: Sequence[Any] = layers
        parts = [_operands(layer) for layer in layers] if all(map(_is_known, layers)) else None
        self.fused = parts[0].format.fused(parts) if parts else None
        self.products: Sequence[Callable[[Tensor], Tensor]] = layers
        if parts and not self.fused and (whole := _joined(parts)):
            self.products = [functools.partial(whole.format.matmul, tensors=whole.tensors, bias=whole.bias)]

    def __call__(self, x: Tensor) -> Tensor:
        if self.fused:
            return self.fused(x)[0]
        outputs = [product(x) for product in self.products]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, -1)

    def after_gate(self, x: Tensor) -> Tensor:
        return self.fused(x, gated=True)[0] if self.fused else self(gate(x))

    def after_norm(
        self, x: Tensor, residual: Tensor | None, alpha: float, norm: Tensor | None, eps: float
    ) -> tuple[Tensor, Tensor]:
        """On the RMS norm of `residual + alpha * x`. Also returns that sum."""
        if self.fused:
            return self.fused(x, residual=residual, alpha=alpha, norm=norm, eps=eps)
        x, total = ops.add_norm(x, residual, alpha, norm, eps)
        return self(x), total
