"""Rounds a model's layers a decoder block at a time."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Collection, Generator, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from ...formats import QuantizedWeight
from ...hf.experts import is_experts, stack_names
from ...hf.structure import dense_weight
from ..calibration.hessians import ExpertHessians, LinearHessians
from ..calibration.lockstep import Feed, batches_of, blocks_in_turn
from ..ranks import Task
from .packer import Packer
from .sensitivity import sensitivities_of
from .sequential import quantize_in_order
from .sinks import first_tokens
from .state import Run


def quantize_blocks(
    packer: Packer,
    windows: Tensor | None,
    finished: Collection[int] = (),
    load: Callable[[nn.Module], None] = lambda block: None,
    more: Sequence[Feed] = (),
) -> Generator[tuple[int, Mapping[str, QuantizedWeight]]]:
    """Yields the place of each of `plan.blocks` that is not `finished`, with its packed layers by name.

    Each is rounded against the original model's activations. The model is not changed.

    Args:
        windows: Tokens to calibrate on, [count, length]; None if no format needs them.
        load: Called before a block's weights are read.
        more: Batches to calibrate on beside the windows.
    """
    model, plan, linear, experts = packer.model, packer.plan, LinearHessians(), dict[nn.Module, ExpertHessians]()
    waiting = {block: place for place, block in enumerate(plan.blocks) if place not in finished}
    watched = [module for block in waiting for module in packer.layers(block) if packer.calibrates(module)]

    def pack(block: nn.Module) -> dict[str, QuantizedWeight]:
        tasks: dict[str, Task] = {}
        for module in packer.layers(block):
            if stack_names(module):
                tasks |= packer.experts(module, experts.pop(module, None))
            else:
                tasks |= packer.linear(module, dense_weight(module), linear.take(module))
        return packer.run(tasks)

    with contextlib.ExitStack() as hooks:
        for module in watched:
            if is_experts(module):
                experts[module] = ExpertHessians(module)
                hooks.enter_context(module.register_forward_pre_hook(experts[module].add, with_kwargs=True))
            else:
                hooks.enter_context(module.register_forward_pre_hook(linear.add))
        batches = [*batches_of(windows, model.device), *more] if watched and windows is not None else []
        turns = blocks_in_turn(model, plan.blocks, batches, head=model.get_output_embeddings())
        for block in hooks.enter_context(contextlib.closing(turns)):
            if block in waiting:
                load(block)
                yield waiting.pop(block), pack(block)
            if not waiting:
                return


def quantize_tables(
    packer: Packer, finished: Collection[int], load: Callable[[nn.Module], None]
) -> Generator[tuple[int, Mapping[str, QuantizedWeight]]]:
    """Likewise for `plan.tables`, whose places follow those of the blocks."""
    for place, (name, table) in enumerate(packer.plan.tables.items(), len(packer.plan.blocks)):
        if place not in finished:
            load(table)
            yield place, packer.run(packer.table(name))


def round_blocks(run: Run) -> None:
    """Needs one block at a time."""
    finished = {place: functools.partial(run.block, place) for place in run.places if f"block-{place}" in run.store}
    run.progress("Quantizing blocks", len(finished), len(run.places))
    if len(finished) == len(run.places):
        return
    packer = Packer(run.model, run.plan, run.seed, run.ranks, run.costs)
    starts = [] if run.windows is None else first_tokens(packer, run.windows)
    if run.is_best:
        sensitivities = functools.partial(sensitivities_of, run)
        blocks: Any = quantize_in_order(packer, run.windows, finished, sensitivities, run.load, starts)
    else:
        blocks = quantize_blocks(packer, run.windows, finished, run.load, starts)
    with contextlib.closing(blocks):
        left = blocks if set(range(len(run.plan.blocks))) - finished.keys() else ()
        tables = quantize_tables(packer, finished, run.load)
        for done, (place, packed) in enumerate(itertools.chain(left, tables), len(finished) + 1):
            run.keep_block(place, packed)
            run.progress("Quantizing blocks", done, len(run.places))
