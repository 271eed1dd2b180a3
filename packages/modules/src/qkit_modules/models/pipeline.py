"""Quantizes a model's layers a decoder block at a time, each against the original model's activations."""

import contextlib
import dataclasses
import zlib
from collections.abc import Callable, Collection, Generator, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..formats import QuantizedWeight
from .experts import dense_stack, is_experts, stack_names
from .hessians import ExpertHessians, LinearHessians
from .lockstep import blocks_in_turn
from .structure import Plan, dense_weight

# On a CPU, small batches stay in cache. On a GPU, each batch's thread holds a cuBLAS workspace, so they should be few.
_CPU_BATCH_TOKENS, _GPU_BATCH_TOKENS = 2048, 8192
_UNREACHED = "no calibration token reached it; quantized without a Hessian"


class _Quantizer:
    def __init__(self, model: Any, plan: Plan, seed: int) -> None:
        self.plan, self.seed, self.linear = plan, seed, LinearHessians()
        self.names: dict[nn.Module, str] = {module: name for name, module in model.named_modules()}
        self.experts: dict[nn.Module, ExpertHessians] = {}

    def layers(self, block: nn.Module) -> Iterator[tuple[Any, list[str]]]:
        """Each module with weights to pack, and their names."""
        for module in block.modules():
            name = self.names[module]
            names = [f"{name}.{stack}" for stack in stack_names(module)] if is_experts(module) else [name]
            if names[0] in self.plan.formats:
                yield module, names

    def watch(self, block: nn.Module, hooks: contextlib.ExitStack) -> bool:
        """Returns whether any of its layers needs a Hessian."""
        watched = [m for m, names in self.layers(block) if any(self.plan.formats[name].calibrates for name in names)]
        for module in watched:
            if is_experts(module):
                self.experts[module] = ExpertHessians(module)
                hooks.enter_context(module.register_forward_pre_hook(self.experts[module].add, with_kwargs=True))
            else:
                hooks.enter_context(module.register_forward_pre_hook(self.linear.add))
        return bool(watched)

    def _seed(self, name: str) -> int:
        """By name, so that a layer's bits do not depend on which other layers are quantized."""
        return zlib.crc32(f"{self.seed} {name}".encode())

    def _pack(self, module: Any, names: list[str]) -> Iterator[tuple[QuantizedWeight, str | None]]:
        if not is_experts(module):
            hessian, form = self.linear.take(module), self.plan.formats[names[0]]
            packed = form.quantize(dense_weight(module), hessian, self._seed(names[0]))
            yield packed, _UNREACHED if hessian is None else None
            return
        hessians, note = (self.experts.pop(module, None) or ExpertHessians(module)).take()
        for name, stack, own in zip(names, stack_names(module), hessians, strict=True):
            yield self.plan.formats[name].quantize_stack(dense_stack(module, stack), own, self._seed(name)), note

    @torch.no_grad()
    def pack(self, block: nn.Module) -> dict[str, QuantizedWeight]:
        return {
            name: dataclasses.replace(packed, note=note) if note and packed.format.calibrates else packed
            for module, names in self.layers(block)
            for name, (packed, note) in zip(names, self._pack(module, names), strict=True)
        }


def quantize_blocks(
    model: Any,
    plan: Plan,
    windows: Tensor | None,
    seed: int,
    finished: Collection[int] = (),
    load: Callable[[nn.Module], None] = lambda block: None,
) -> Generator[tuple[int, Mapping[str, QuantizedWeight]]]:
    """Yields the place of each of `plan.blocks` that is not `finished`, with its packed layers by name.

    The model is not changed, and the caller may change a block once it has been yielded.

    Args:
        windows: Tokens to calibrate on, [count, length]; None if no format needs them.
        load: Called before a block's weights are read.
    """
    quantizer = _Quantizer(model, plan, seed)
    waiting = {block: place for place, block in enumerate(plan.blocks) if place not in finished}
    with contextlib.ExitStack() as hooks:
        watched = {block for block in waiting if quantizer.watch(block, hooks)}
        batches: list[Tensor] = []
        if watched:
            assert windows is not None
            batch_tokens = _CPU_BATCH_TOKENS if model.device.type == "cpu" else _GPU_BATCH_TOKENS
            batches = list(windows.to(model.device).split(max(batch_tokens // windows.shape[1], 1)))
        turns = blocks_in_turn(model, plan.blocks, batches, head=model.get_output_embeddings())
        for block in hooks.enter_context(contextlib.closing(turns)):
            if block in waiting:
                load(block)
                yield waiting.pop(block), quantizer.pack(block)
            if not waiting:
                return
