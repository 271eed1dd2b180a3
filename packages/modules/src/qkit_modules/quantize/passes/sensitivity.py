"""Measures what an error in each output of each linear layer costs the model's predictions."""

import functools

from torch import Tensor

from ...hf.experts import stack_names
from ..calibration.gradients import output_sensitivities
from .packer import layers_of
from .state import Run


def _kept(run: Run) -> list[bool]:
    return [f"sensitivities-{place}" in run.store for place in range(len(run.plan.blocks))]


def has_sensitivities(run: Run) -> bool:
    return run.is_best and run.store.get("whole")[1]


def measure_sensitivities(run: Run) -> None:
    """Needs the whole model. A resumed job does as it did before, whatever memory is free now."""
    if not run.is_best:
        return
    if "whole" not in run.store:
        started = any(f"block-{place}" in run.store for place in run.places)
        run.store.put("whole", {}, any(_kept(run)) or (run.fits_twice and not started))
    if not has_sensitivities(run) or all(_kept(run)):
        return
    names = {
        module: name
        for module, (name, *_) in layers_of(run.model, run.plan).items()
        if not stack_names(module) and run.plan.formats[name].calibrates and name != run.plan.tied
    }
    with run.whole_model():
        step = functools.partial(run.progress, "Measuring sensitivity")
        found = output_sensitivities(run.model, list(names), run.windows[::2], run.seed, step) if names else {}
    for place, block in enumerate(run.plan.blocks):
        run.store.put(f"sensitivities-{place}", {names[m]: found.pop(m) for m in block.modules() if m in found})


def sensitivities_of(run: Run, place: int) -> dict[str, Tensor]:
    tensors = run.store.get(f"sensitivities-{place}")[0] if has_sensitivities(run) else {}
    return {name: tensor.to(run.model.device, copy=True) for name, tensor in tensors.items()}
