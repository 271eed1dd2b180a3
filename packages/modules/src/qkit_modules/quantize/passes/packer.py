"""Turns a layer and its statistics into packed weights."""

import dataclasses
import functools
import zlib
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ...formats import QuantizedWeight
from ...hf.experts import dense_stack, is_experts, packed_experts, stack_names
from ...hf.structure import dense_weight
from ...layers import QuantizedLinear, linear_for
from ..calibration.hessians import ExpertHessians
from ..plan import Plan
from ..ranks import Ranks, Task

_UNREACHED = "no calibration token reached it; quantized without a Hessian"
_OPAQUE = "these experts have code of their own: quantized without a Hessian, and decoded at each use"
LOOKUPS = "{}/lookups"  # among the costs: the Hessian that a table's error has where its rows are looked up
_COST_DAMPING = 0.3  # gradients have heavy tails, so an output's cost on new text is nearer to the mean


def layers_of(model: Any, plan: Plan) -> dict[Any, list[str]]:
    """Each module in `plan.blocks` with weights to pack, and their names. A tied head has that of its table."""
    named = (
        (module, [f"{name}.{stack}" for stack in stack_names(module)] or [name])
        for name, module in model.named_modules()
    )
    found = {
        module: names
        for module, names in named
        if names[0] in plan.formats and names[0] not in (*plan.tables, plan.tied)
    }
    return found | ({model.get_output_embeddings(): [plan.tied]} if plan.tied else {})


def stand_in(module: Any, names: list[str], packed: Mapping[str, QuantizedWeight]) -> nn.Module:
    """The packed module for a dense one."""
    if stack_names(module):
        return packed_experts(module, {name.rpartition(".")[2]: packed[name] for name in names})
    weight = packed[names[0]]
    return (QuantizedLinear if weight.format.looks_up else linear_for)(weight.format, weight.tensors, module.bias)


class Packer:
    def __init__(self, model: Any, plan: Plan, seed: int, ranks: Ranks, costs: Mapping[str, Tensor]) -> None:
        self.model, self.plan, self.seed, self.ranks, self.costs = model, plan, seed, ranks, costs
        self.names = layers_of(model, plan)

    def layers(self, block: nn.Module) -> list[Any]:
        return [module for module in block.modules() if module in self.names]

    def calibrates(self, module: nn.Module) -> bool:
        is_opaque = stack_names(module) and not is_experts(module)  # its own code hides what each stack reads
        return not is_opaque and any(self.plan.formats[name].calibrates for name in self.names[module])

    def _task(self, name: str, weight: Tensor, quantize: Callable[..., QuantizedWeight], note: str | None) -> Task:
        def run() -> QuantizedWeight:
            # Seeded by name, so that a layer's bits do not depend on which other layers are quantized, or where.
            packed = quantize(seed=zlib.crc32(f"{self.seed} {name}".encode()))
            return dataclasses.replace(packed, note=note) if note and packed.format.calibrates else packed

        return Task(weight.numel(), run)

    def row_costs(self, name: str) -> Tensor:
        """What an error in each output costs: nothing, if no gradient came by."""
        costs = self.costs.get(name, torch.zeros(1, device=self.model.device))
        return costs + _COST_DAMPING * costs.mean(-1, keepdim=True)

    def diagonal(self, name: str) -> Tensor | None:
        """The layer's sensitivity, if its format has a use for the measured costs."""
        return self.row_costs(name) if name in self.costs and self.plan.formats[name].weighs_outputs else None

    def linear(
        self, module: nn.Module, weight: Tensor, hessian: Tensor | None, sensitivity: Tensor | None = None
    ) -> dict[str, Task]:
        if (
            (name := self.names[module][0]) == self.plan.tied
            and hessian is not None
            and LOOKUPS.format(name) in self.costs
        ):
            # A token's row counts by how often the token comes, in the head as in the lookup. So the two add up.
            hessian = self.costs[name].sum() * hessian + self.costs[LOOKUPS.format(name)]
        return self.matrix(name, weight.detach(), hessian, sensitivity)

    def table(self, name: str) -> dict[str, Task]:
        return self.matrix(
            name, dense_weight(self.plan.tables[name]).detach(), self.costs.get(LOOKUPS.format(name)), None
        )

    def matrix(self, name: str, weight: Tensor, hessian: Tensor | None, sensitivity: Tensor | None) -> dict[str, Task]:
        format, sensitivity = self.plan.formats[name], self.diagonal(name) if sensitivity is None else sensitivity
        quantize = format.quantize if sensitivity is None else functools.partial(format.quantize_weighted, sensitivity)
        note = _UNREACHED if hessian is None and name not in self.plan.uncalibrated else None
        return {name: self._task(name, weight, functools.partial(quantize, weight, hessian), note)}

    def experts(self, module: nn.Module, statistics: ExpertHessians | None) -> dict[str, Task]:
        (hessians, note), tasks = (statistics or ExpertHessians(module)).take(), {}
        for name, stack, statistic in zip(self.names[module], stack_names(module), hessians, strict=True):
            weights, format, costs = dense_stack(module, stack).detach(), self.plan.formats[name], self.diagonal(name)
            quantize = (
                format.quantize_stack if costs is None else functools.partial(format.quantize_stack_weighted, costs)
            )
            quantize = functools.partial(quantize, weights, statistic)
            tasks[name] = self._task(name, weights, quantize, note if is_experts(module) else _OPAQUE)
        return tasks

    def run(self, tasks: Mapping[str, Task]) -> dict[str, QuantizedWeight]:
        return self.ranks.share(tasks, self.model.device)
