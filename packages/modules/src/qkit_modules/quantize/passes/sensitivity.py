"""Measures what an error in each output of each linear layer costs the model's predictions."""

import functools

from torch import Tensor

from ...hf.experts import is_experts
from ..calibration.gradients import output_sensitivities
from .packer import layers_of
from .state import Run


def has_sensitivities(run: Run) -> bool:
    return "sensitivities" in run.store


def measure_sensitivities(run: Run) -> None:
    """Needs the whole model. A resumed job does as it did before, whatever memory is free now."""
    started = any(f"block-{place}" in run.store for place in run.places)
    if not run.is_best or has_sensitivities(run) or started or not run.fits_twice:
        return
    names = {
        module: name
        for module, (name, *_) in layers_of(run.model, run.plan).items()
        if not is_experts(module) and run.plan.formats[name].calibrates
    }
    with run.whole_model():
        step = functools.partial(run.progress, "Measuring sensitivity")
        found = output_sensitivities(run.model, list(names), run.windows[::2], run.seed, step) if names else {}
    for place, block in enumerate(run.plan.blocks):
        run.store.put(f"sensitivities-{place}", {names[m]: found.pop(m) for m in block.modules() if m in found})
    run.store.put("sensitivities", {})


def sensitivities_of(run: Run, place: int) -> dict[str, Tensor]:
    tensors = run.store.get(f"sensitivities-{place}")[0] if has_sensitivities(run) else {}
    return {name: tensor.to(run.model.device, copy=True) for name, tensor in tensors.items()}
