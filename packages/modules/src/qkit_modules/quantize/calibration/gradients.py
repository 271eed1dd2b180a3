"""Backward passes through a whole model, which must all be in memory: what an error in each layer costs it.

The loss is that of tokens drawn from the model's own predictions. The mean of g gᵀ over its gradients is then the
curvature of the KL divergence from the model.
"""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from ...hf.structure import dense_weight

_FULL_OUTPUTS = 2048

Step = Callable[[int, int], None]  # steps done, steps in all
# A hook sees a module's call and its output, and returns what to do with the gradient of that output.
Hook = Callable[[Any, tuple[Any, ...], dict[str, Any], Tensor], Callable[[Tensor], None]]


@contextlib.contextmanager
def repeatable_gradients(device: torch.device) -> Iterator[None]:
    """A GPU's fused attention and scattered sums add in any order, so a resumed job would give other bytes."""
    with contextlib.ExitStack() as undo:
        undo.enter_context(torch.enable_grad())
        if device.type == "cuda" and not torch.are_deterministic_algorithms_enabled():
            undo.enter_context(sdpa_kernel(SDPBackend.MATH))
            undo.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", ".*[Dd]eterministic")
            torch.use_deterministic_algorithms(True, warn_only=True)
            undo.callback(torch.use_deterministic_algorithms, False)
        yield


def _backward_passes(model: Any, modules: list[Any], hook: Hook, windows: Tensor, seed: int, step: Step) -> None:
    generator, leaves = torch.Generator().manual_seed(seed), list[Tensor]()

    def start(module: nn.Module, args: Any, output: Tensor) -> Tensor:
        leaves.append(output.detach().requires_grad_())
        return leaves[-1].clone()  # which the model may change in place

    def watch(module: nn.Module, args: Any, kwargs: Any, output: Tensor) -> None:
        if output.requires_grad:
            with torch.no_grad():
                output.register_hook(hook(module, args, kwargs, output))

    with contextlib.ExitStack() as hooks, repeatable_gradients(model.device):
        hooks.enter_context(model.get_input_embeddings().register_forward_hook(start))
        for module in modules:
            hooks.enter_context(module.register_forward_hook(watch, with_kwargs=True))
        for done, window in enumerate(windows.to(model.device), 1):
            logits = model(window[None], use_cache=False).logits[0]
            chances = logits.detach().float().softmax(-1)
            running = chances.cumsum(-1)
            draws = torch.rand(len(window), 1, generator=generator, device="cpu").to(logits.device) * running[:, -1:]
            drawn = torch.searchsorted(running, draws).clamp(max=logits.shape[1] - 1)
            chances[torch.arange(len(window), device=logits.device), drawn[:, 0]] -= 1
            torch.autograd.grad(logits, leaves, chances.to(logits.dtype), allow_unused=True)
            leaves.clear()
            step(done, len(windows))


def output_sensitivities(model: Any, layers: list[Any], windows: Tensor, seed: int, step: Step) -> dict[Any, Tensor]:
    """Each linear layer's sum of g gᵀ. A large layer that widens gets only the diagonal, to save memory."""
    sums: dict[Any, Tensor] = {}

    def hook(layer: Any, *_: Any) -> Callable[[Tensor], None]:
        def add(gradient: Tensor) -> None:
            rows, (outputs, inputs) = gradient.reshape(-1, gradient.shape[-1]).float(), dense_weight(layer).shape
            product = rows.square().sum(0) if outputs > max(2 * inputs, _FULL_OUTPUTS) else rows.T @ rows
            sums[layer] = sums[layer].add_(product) if layer in sums else product

        return add

    _backward_passes(model, layers, hook, windows, seed, step)
    return sums


def costs_of(
    model: Any, stand_ins: Mapping[Any, nn.Module], windows: Tensor, seed: int, step: Step
) -> dict[Any, float]:
    """The KL divergence per token that each module's stand-in would cause by itself, to second order."""
    costs = dict.fromkeys(stand_ins, 0.0)

    def hook(module: Any, args: Any, kwargs: Any, output: Tensor) -> Callable[[Tensor], None]:
        error = stand_ins[module](*args, **kwargs) - output

        def add(gradient: Tensor) -> None:
            costs[module] += (gradient.float() * error).sum(-1).square().sum().item() / (2 * windows.numel())

        return add

    _backward_passes(model, list(stand_ins), hook, windows, seed, step)
    return costs
