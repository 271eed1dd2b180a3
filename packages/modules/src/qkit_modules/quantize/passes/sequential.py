"""Quantizes each layer on what the layers quantized before it give it, aiming at the original layer's outputs.

Every batch runs twice, side by side: through the original weights, and through those packed so far. Both wait at each
layer until it is packed, and at the end of each block until all have got there, since only one block may be in memory.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ...formats import QuantizedWeight
from ...hf.experts import stack_names
from ...hf.structure import dense_weight
from ..calibration.hessians import Drift, ExpertHessians
from ..calibration.lockstep import Batch, Feed, batches_of, diverted, pause, started
from ..ranks import Task
from .packer import Packer, stand_in

Packed = dict[str, QuantizedWeight]
# The whole correction is best for each layer's own outputs, but not for the model. On SmolLM2 at 2 bits, shares of 0,
# 0.4 and 1 gave a KL divergence of 0.74, 0.64 and 0.81 on chat, and of 0.40, 0.34 and 0.46 on WikiText.
_CORRECTION_SHARE = 0.4


class _Twins:
    """The two runs of every batch."""

    def __init__(self, packer: Packer, cleanup: contextlib.ExitStack, batches: Sequence[Feed]) -> None:
        self.packer, self.stand_ins, self.waiting = packer, dict[nn.Module, nn.Module](), set(packer.names)
        for module in packer.names:
            cleanup.enter_context(diverted(module, self._forward))
        for block in packer.plan.blocks:
            if block not in packer.names:
                cleanup.enter_context(block.register_forward_hook(pause))
        self.originals, self.followers = (cleanup.enter_context(started(packer.model, batches)) for _ in range(2))

    def _forward(self, module: nn.Module, dense: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        batch = threading.current_thread()
        if isinstance(batch, Batch) and module in self.waiting:
            batch.pause_at(module, *args, **kwargs)
        return (self.stand_ins.get(module, dense) if batch in self.followers else dense)(*args, **kwargs)

    def stops(self) -> Iterator[nn.Module]:
        """Each layer or end of a block at which batches wait. They go on when the next is asked for."""
        blocks, batches = self.packer.plan.blocks, self.originals + self.followers
        order = {m: i for i, m in enumerate(m for block in blocks for m in (*self.packer.layers(block), block))}
        for batch in batches:
            batch.advance()
        while stops := [batch.pause.module for batch in batches if batch.pause]:
            yield (stop := min(stops, key=order.__getitem__))
            for batch in batches:
                if batch.pause and batch.pause.module is stop:
                    batch.advance()

    def tasks(self, module: Any, sharers: list[Any], sensitivities: Mapping[str, Tensor]) -> dict[str, Task]:
        """For `module`, and the layers that read the same input."""
        here = [
            (original, follower.pause)
            for original, follower in zip(self.originals, self.followers, strict=True)
            if follower.pause and follower.pause.module is module and any(map(self.packer.calibrates, sharers))
        ]
        if stack_names(module):  # the two runs send different tokens to an expert, so there is nothing to aim at
            statistics = ExpertHessians(module)
            for _, call in here:
                statistics.add(*call)
            return self.packer.experts(module, statistics)
        drift, tasks = Drift(), dict[str, Task]()
        for original, call in here:
            x, twin = call.args[0], original.pause
            whole = x.shape[:-1].numel() == original.tokens.numel()  # or else the rows may be other tokens
            paired = twin and twin.module is module and whole and twin.args[0].shape == x.shape
            drift.add(x, twin.args[0] if twin and paired else x)
        hessian, correction = drift.take()
        for layer in sharers:
            weight = dense_weight(layer)
            is_table = self.packer.names[layer] == [self.packer.plan.tied]  # whose rows are looked up as well
            if correction is not None and self.packer.calibrates(layer) and not is_table:
                weight = weight + _CORRECTION_SHARE * (weight.float() @ correction)
            tasks |= self.packer.linear(layer, weight, hessian, sensitivities.get(self.packer.names[layer][0]))
        return tasks

    def follow(self, modules: list[Any], packed: Packed) -> None:
        self.stand_ins |= {module: stand_in(module, self.packer.names[module], packed) for module in modules}
        self.waiting -= set(modules)


def quantize_in_order(
    packer: Packer,
    windows: Tensor,
    finished: Mapping[int, Callable[[], Packed]],
    sensitivities: Callable[[int], Mapping[str, Tensor]],
    load: Callable[[nn.Module], None],
    more: Sequence[Feed] = (),
) -> Generator[tuple[int, Packed]]:
    """As `quantize_blocks`. By its place, `finished` reads a block's packed layers, and `sensitivities` its layers'."""
    plan = packer.plan
    left = {block: place for place, block in enumerate(plan.blocks)}
    block_of = {module: block for block in left for module in (*packer.layers(block), block)}
    packed: dict[nn.Module, Packed] = {block: {} for block in left}
    sensitivities = functools.lru_cache(1)(sensitivities)

    @torch.no_grad()
    def pack(module: nn.Module, block: nn.Module) -> None:
        layers, place = [each for each in packer.layers(block) if each in twins.waiting], left[block]
        if place in finished:
            packed[block] = finished[place]()
        else:
            layers = [each for each in layers if plan.inputs.get(each, each) is plan.inputs.get(module, module)]
            packed[block] |= packer.run(twins.tasks(module, layers, sensitivities(place)))
        twins.follow(layers, packed[block])

    def finish(block: nn.Module) -> Iterator[tuple[int, Packed]]:
        load(block)
        for module in packer.layers(block):
            if module in twins.waiting:  # no batch came by
                pack(module, block)
        twins.stand_ins.clear()
        place, done = left.pop(block), packed.pop(block)
        if place not in finished:
            yield place, {name: done[name] for module in packer.layers(block) for name in packer.names[module]}

    with contextlib.ExitStack() as cleanup:
        twins = _Twins(packer, cleanup, [*batches_of(windows, packer.model.device), *more])
        for stop in twins.stops():
            if stop in twins.waiting:
                pack(stop, block_of[stop])
            if stop in left:
                yield from finish(stop)
            if not left:
                break
        for block in list(left):
            yield from finish(block)
