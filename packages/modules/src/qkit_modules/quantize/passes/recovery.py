"""Tunes a quantized model's scales and norms, so that it predicts like the original."""

import copy
import dataclasses
import functools
import itertools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ...formats import QuantizedWeight
from ...hf.swap import owner_of, swap_in
from ...layers import QuantizedLinear, attribute
from ..calibration.gradients import Step, repeatable_gradients
from .sensitivity import has_sensitivities
from .state import Run

# The rate is this times the root of the divergence, which is about the size of the errors to be undone.
_RATE, _STEP_TOKENS = 3e-3, 512
_STRETCHES = 0.5, 1, 2  # of the way that training went; the best is kept, which forgives a poor rate


def _student(model: Any, packed: Mapping[str, QuantizedWeight], tied_head: bool) -> Any:
    """A quantized model that shares its dense tensors with `model`."""
    shared = {id(tensor): tensor for tensor in itertools.chain(model.parameters(), model.buffers())}
    student = copy.deepcopy(model, shared)
    swap_in(student, packed, tied_head)
    for name, layer in list(student.named_modules()):
        if isinstance(layer, QuantizedLinear) and layer.parts:  # the plain class has no mode that freezes a tensor
            student.set_submodule(name, QuantizedLinear(layer.format, layer.tensors(), layer.bias))
    return student


def _divergence(model: Any, student: Any, tensors: dict[str, Tensor], window: Tensor) -> Tensor:
    with torch.no_grad():
        wanted = model(window[None], use_cache=False).logits[0].float().log_softmax(-1)
    logits = torch.func.functional_call(student, tensors, window[None], {"use_cache": False}, tie_weights=False).logits
    terms = wanted.exp() * (wanted - logits[0].float().log_softmax(-1))
    return terms.masked_fill(wanted == -torch.inf, 0).sum(-1).mean()


def distil(
    model: Any,
    packed: Mapping[str, QuantizedWeight],
    windows: Tensor,
    held_back: Tensor,
    step: Step,
    tied_head: bool = False,
) -> tuple[dict[str, QuantizedWeight], dict[str, Tensor], tuple[float, float]]:
    """One pass of distillation. `model` is not changed.

    Returns the layers, the norms by their names in the state dict, and the KL divergence before and after on
    `held_back`. Unless that fell, the layers are those given and there are no norms.
    """
    student, modules = _student(model, packed, tied_head), dict(model.named_modules())
    places = {
        f"{owner}.{attribute(part, key)}": (name, key)
        for name, weight in packed.items()
        for owner, part in [owner_of(modules, name)]
        for key, tensor in weight.tensors.items()
        if tensor.shape[-1] in weight.format.shape  # a table's gradient would take nearly as long as all the rest
    }
    norms = {f"{name}.weight" for name, module in modules.items() if "Norm" in type(module).__name__}
    tuned = {name: p.detach() for name, p in student.named_parameters() if name in places or name in norms}
    frozen = {name: p.detach() for name, p in student.named_parameters(remove_duplicate=False)}
    # Each number is tuned by a factor, so that one rate suits them all.
    gains = {name: nn.Parameter(torch.zeros_like(tensor, dtype=torch.float32)) for name, tensor in tuned.items()}

    def current(stretch: float = 1) -> dict[str, Tensor]:
        return {name: (tensor * (stretch * gains[name]).exp()).to(tensor.dtype) for name, tensor in tuned.items()}

    pieces, judges = (
        [piece for window in each.to(model.device) for piece in window.split(_STEP_TOKENS)]
        for each in (windows, held_back)
    )
    training = [pieces[i] for i in torch.randperm(len(pieces), generator=torch.Generator().manual_seed(0))]

    @torch.no_grad()
    def score(tensors: dict[str, Tensor]) -> float:
        return sum(_divergence(model, student, tensors, piece).item() for piece in judges) / len(judges)

    before, optimizer = score({}), torch.optim.Adam(gains.values(), betas=(0.8, 0.99))
    rate = _RATE * max(before, 0) ** 0.5
    with repeatable_gradients(model.device):
        for done, piece in enumerate(training):
            optimizer.param_groups[0]["lr"] = rate * min((done + 1) / 4, 1) * (1 - done / len(training))
            optimizer.zero_grad()
            _divergence(model, student, frozen | current(), piece).backward()
            if nn.utils.clip_grad_norm_(gains.values(), 1.0).isfinite():
                optimizer.step()
            step(done + 1, len(training))
    stored = model.config.dtype or model.dtype  # a norm is judged as it will be saved
    with torch.no_grad():
        tries = [{n: t.to(stored).to(t.dtype) if n in norms else t for n, t in current(s).items()} for s in _STRETCHES]
    after, result = min(((score(each), each) for each in tries), key=lambda pair: pair[0])
    if not after < before:
        return dict(packed), {}, (before, before)
    layers = {name: dataclasses.replace(weight, tensors=dict(weight.tensors)) for name, weight in packed.items()}
    for place in places.keys() & result.keys():
        layers[places[place][0]].tensors[places[place][1]] = result.pop(place)
    return layers, result, (before, after)


def recover(run: Run) -> None:
    """Needs the whole model, as the sensitivities did."""
    if not has_sensitivities(run):
        if run.is_best:
            run.remarks["Recovery"] = "left out, as was the outputs' sensitivity: both need the whole model in memory"
        return
    if "recovery" not in run.store:
        packed = {name: weight for place in run.places for name, weight in run.block(place).items()}
        with run.whole_model():
            step = functools.partial(run.progress, "Recovering")
            tuned, norms, scores = distil(
                run.model, packed, run.windows, run.held_back, step, run.plan.tied is not None
            )
        changed = {
            f"{name}/{key}": tensor
            for name, weight in tuned.items()
            for key, tensor in weight.tensors.items()
            if tensor is not packed[name].tensors[key]
        }
        run.store.put("recovery", changed | norms, scores)
    before, after = run.store.get("recovery")[1]
    gain = f"lowered the KL divergence from {before:.4f} to {after:.4f}"
    run.remarks["Recovery"] = gain if after < before else "did not help, and was undone"
