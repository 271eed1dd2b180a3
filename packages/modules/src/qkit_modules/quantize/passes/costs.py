"""Measures what an error in each output of each layer costs the model's predictions, a block at a time."""

import functools

from torch import Tensor

from ..._memory import lack_of_memory
from ...hf.folder import first_line
from ..calibration.gradients import output_costs
from ..calibration.tokens import some_of
from .packer import layers_of
from .state import Run

_TOKENS = 4096


def measure_costs(run: Run) -> None:
    """Rounding gives the costly outputs less of the noise, and the costly layers get the wider codes."""
    plan = run.plan
    if not (plan.choices or any(format.weighs_outputs for format in plan.formats.values())) or run.windows is None:
        return
    if "costs" not in run.store:
        layers, step = layers_of(run.model, plan), functools.partial(run.progress, "Weighing each output")
        costs: dict[str, Tensor] = {}
        try:
            windows, failure = some_of(run.windows, _TOKENS), None
            found = output_costs(run.model, list(layers), plan.blocks, run.load, windows, run.seed, step)
            costs = {name: cost for m in found for name, cost in zip(layers[m], found[m], strict=True)}
        except RuntimeError as error:  # as autograd raises for an operation that has no gradient
            if lack_of_memory(error):
                raise
            failure = first_line(error)
        run.store.put("costs", costs, failure)
    tensors, failure = run.store.get("costs")
    run.costs.update({name: tensor.to(run.model.device, copy=True) for name, tensor in tensors.items()})
    if failure:
        run.remarks["Outputs' costs"] = f"left out, since the model has no backward pass ({failure})"
