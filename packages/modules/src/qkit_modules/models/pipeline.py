"""Quantizes a model's layers in place, a decoder block at a time, each against the original model's activations."""

import contextlib
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..formats import WeightFormat
from ..layers import linear_for
from .calibration import Progress
from .lockstep import blocks_in_turn
from .structure import decoder_blocks, dense_weight

# On a CPU, small batches stay in cache. On a GPU, each batch's thread holds a cuBLAS workspace, so they should be few.
_CPU_BATCH_TOKENS, _GPU_BATCH_TOKENS = 2048, 8192
_PANEL = 256


class _Hessians:
    """Sums x xᵀ over the inputs of layers, from forward hooks."""

    def __init__(self) -> None:
        self.sums: dict[nn.Module, tuple[Tensor, int]] = {}
        self.last: tuple[Tensor, int, Tensor] | None = None

    def _lower_triangle(self, x: Tensor) -> Tensor:
        # Query, key and value, or gate and up, read the same tensor one after another.
        if self.last is None or self.last[0] is not x or self.last[1] != x._version:
            rows = x.reshape(-1, x.shape[-1]).float()
            product = rows.new_zeros(x.shape[-1], x.shape[-1])
            for start in range(0, len(product), _PANEL):
                end = start + _PANEL
                product[start:end, :end] = rows[:, start:end].T @ rows[:, :end]
            self.last = x, x._version, product
        return self.last[2]

    def add(self, layer: nn.Module, args: tuple[Tensor]) -> None:
        (x,), (total, count) = args, self.sums.get(layer, (None, 0))
        product = self._lower_triangle(x)
        self.sums[layer] = product.clone() if total is None else total.add_(product), count + x.numel() // x.shape[-1]

    def take(self, layer: nn.Module) -> Tensor | None:
        total, count = self.sums.pop(layer, (None, 0))
        self.last = None
        return (total.tril() + total.tril(-1).T) / count if total is not None and count else None


@dataclass(frozen=True)
class LayerResult:
    """See `QuantizedWeight`."""

    error: float
    note: str | None


@torch.no_grad()
def quantize_layers(
    model: Any, formats: Mapping[str, WeightFormat], windows: Tensor, seed: int, progress: Progress
) -> dict[str, LayerResult]:
    """Replaces the layers that `formats` names, calibrating on `windows` of tokens [count, length]."""
    names: dict[Any, str] = {model.get_submodule(name): name for name in formats}
    blocks, hessians, results = decoder_blocks(model), _Hessians(), {}
    batch_tokens = _CPU_BATCH_TOKENS if model.device.type == "cpu" else _GPU_BATCH_TOKENS
    batches = windows.to(model.device).split(max(batch_tokens // windows.shape[1], 1))
    hooks = {layer: layer.register_forward_pre_hook(hessians.add) for layer in names}
    progress("Quantizing blocks", 0, len(blocks))
    with contextlib.closing(blocks_in_turn(model, blocks, batches)) as turns:
        for done, block in enumerate(turns, 1):
            layers: list[Any] = [module for module in block.modules() if module in names]
            for layer in layers:
                name, hessian = names.pop(layer), hessians.take(layer)
                hooks.pop(layer).remove()
                # Seeded by name, so that a layer's bits do not depend on which other layers are quantized.
                packed = formats[name].quantize(dense_weight(layer), hessian, zlib.crc32(f"{seed} {name}".encode()))
                model.set_submodule(name, linear_for(packed.format, packed.tensors, layer.bias))
                note = (
                    "no calibration token reached it; quantized without a Hessian" if hessian is None else packed.note
                )
                results[name] = LayerResult(packed.error, note)
            progress("Quantizing blocks", done, len(blocks))
    return results
