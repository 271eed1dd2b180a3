"""Measures what an error in each output of each layer costs the model's predictions, a block at a time."""

import functools

from torch import Tensor

from ..._memory import lack_of_memory
from ...hf.experts import is_experts, stack_names
from ...hf.folder import first_line
from ...hf.structure import multiplier_of
from ..calibration.gradients import output_costs
from ..calibration.tokens import some_of
from .packer import LOOKUPS, layers_of
from .state import Run

_TOKENS = 4096


def measure_costs(run: Run) -> None:
    """Rounding gives the costly outputs less of the noise, and the costly layers get the wider codes."""
    plan = run.plan
    if run.windows is None or not (plan.choices or any(f.weighs_outputs or f.looks_up for f in plan.formats.values())):
        return
    if "costs" not in run.store:
        layers, step = layers_of(run.model, plan), functools.partial(run.progress, "Weighing each output")
        layers = {module: names for module, names in layers.items() if is_experts(module) or not stack_names(module)}
        tables = {run.model.get_submodule(name): name for name, format in plan.formats.items() if format.looks_up}
        costs: dict[str, Tensor] = {}
        try:
            windows, failure = some_of(run.windows, _TOKENS), None
            found = output_costs(run.model, [*layers, *tables], plan.blocks, run.load, windows, run.seed, step)
            costs = {name: cost for m in layers if m in found for name, cost in zip(layers[m], found[m], strict=True)}
            costs |= {LOOKUPS.format(tables[m]): found[m][0] * multiplier_of(m) ** 2 for m in tables if m in found}
        except RuntimeError as error:  # as autograd raises for an operation that has no gradient
            if lack_of_memory(error):
                raise
            failure = first_line(error)
        run.store.put("costs", costs, failure)
    tensors, failure = run.store.get("costs")
    run.costs.update({name: tensor.to(run.model.device, copy=True) for name, tensor in tensors.items()})
    if failure:
        run.remarks["Outputs' costs"] = f"left out, since the model has no backward pass ({failure})"
