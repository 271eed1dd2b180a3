"""Linear layers that read one input, as few products as their format allows."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..formats import Operands
from ..formats.dense import DenseFormat
from ..layers import QuantizedLinear
from . import ops


def _is_known(layer: nn.Module) -> bool:
    """Whether it computes its format's product, and no more."""
    return type(layer) is nn.Linear or (isinstance(layer, QuantizedLinear) and layer.is_plain)


def _operands(layer: Any) -> Operands:
    if isinstance(layer, QuantizedLinear):
        # A view keeps its base, and so its old memory, even once `_adjoined` has moved it.
        layer._buffers.update({name: t.data for name, t in layer._buffers.items() if t is not None and t._is_view()})
        return Operands(layer.format, layer.tensors(), layer.bias)
    return Operands(DenseFormat(*layer.weight.shape), {"weight": layer.weight}, layer.bias)


def _adjoined(tensors: Sequence[Tensor]) -> Tensor:
    """Their concatenation, of which each becomes a view: the model keeps working, and nothing is held twice."""
    first, lengths = tensors[0].detach(), [len(tensor) for tensor in tensors]
    same = all(
        t.is_contiguous() and t.untyped_storage().data_ptr() == first.untyped_storage().data_ptr() for t in tensors
    )
    if same and all(a.data_ptr() + a.nbytes == b.data_ptr() for a, b in itertools.pairwise(tensors)):
        return first.as_strided((sum(lengths), *first.shape[1:]), first.stride())
    with torch.inference_mode(first.is_inference()), torch.no_grad():
        whole = torch.cat(list(tensors))
        for tensor, view in zip(tensors, whole.split(lengths), strict=True):
            tensor.data = view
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


class Projection:
    """The layers' outputs side by side. A layer that is not known, such as one with an adapter, is simply called."""

    def __init__(self, *layers: nn.Module) -> None:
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
        return self.fused(x, gated=True)[0] if self.fused else self(ops.gate(x))

    def after_norm(
        self, x: Tensor, residual: Tensor | None, alpha: float, norm: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        """On the RMS norm of `residual + alpha * x`. Also returns that sum."""
        if self.fused:
            return self.fused(x, residual=residual, alpha=alpha, norm=norm, eps=eps)
        x, total = ops.add_norm(x, residual, alpha, norm, eps)
        return self(x), total
