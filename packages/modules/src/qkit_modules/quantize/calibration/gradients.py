"""Backward passes through a model: what an error in each layer's outputs costs it.

The loss is that of tokens drawn from the model's own predictions. The mean of g gᵀ over its gradients is then the
curvature of the KL divergence from the model.
"""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from ...hf.experts import activation_of, biases, dense_stack, is_experts, routed_inputs, stack_names
from ...hf.structure import dense_weight
from .hessians import as_rows, outer_sum
from .lockstep import diverted

_FULL_OUTPUTS = 2048
# Each batch reads a streamed model twice, and holds a few copies of its logits.
_CPU_BATCH_TOKENS, _GPU_BATCH_TOKENS = 1024, 2048
_PRIOR_TOKENS = 16  # an expert starts from so many made-up tokens, with the mean gradient of all experts

Step = Callable[[int, int], None]  # steps done, steps in all
# A hook sees a module's arguments, and then the gradient of its output.
Hook = Callable[[Any, Sequence[Any], Tensor], None]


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


def _backward_passes(
    model: Any, modules: Sequence[Any], hook: Hook, batches: Sequence[Tensor], seed: int, step: Step
) -> None:
    generator, leaves = torch.Generator().manual_seed(seed), list[Tensor]()

    def start(module: nn.Module, args: Any, output: Tensor) -> Tensor:
        leaves.append(output.detach().requires_grad_())
        return leaves[-1].clone()  # which the model may change in place

    def watch(module: nn.Module, args: Any, kwargs: Any, output: Tensor) -> None:
        if output.requires_grad:
            kept = (
                [each.detach() for each in routed_inputs(module, *args, *kwargs.values())] if is_experts(module) else []
            )
            output.register_hook(functools.partial(hook, module, kept))

    with contextlib.ExitStack() as hooks, repeatable_gradients(model.device):
        for table in dict.fromkeys(
            [model.get_input_embeddings(), *(m for m in modules if isinstance(m, nn.Embedding))]
        ):
            hooks.enter_context(table.register_forward_hook(start))
        for module in modules:
            hooks.enter_context(module.register_forward_hook(watch, with_kwargs=True))
        for done, batch in enumerate(batches, 1):
            logits = model(batch.to(model.device), use_cache=False).logits.flatten(0, 1)
            chances = logits.detach().float().softmax(-1)
            running = chances.cumsum(-1)
            draws = torch.rand(len(logits), 1, generator=generator, device="cpu").to(logits.device) * running[:, -1:]
            drawn = torch.searchsorted(running, draws).clamp(max=logits.shape[1] - 1)
            del running
            chances[torch.arange(len(logits), device=logits.device), drawn[:, 0]] -= 1
            torch.autograd.grad(logits, leaves, chances.to(logits.dtype), allow_unused=True)
            leaves.clear()
            step(done, len(batches))


def output_sensitivities(model: Any, layers: list[Any], windows: Tensor, seed: int, step: Step) -> dict[Any, Tensor]:
    """Each linear layer's sum of g gᵀ. A large layer that widens gets only the diagonal, to save memory.

    The whole model must be in memory.
    """
    sums: dict[Any, Tensor] = {}

    def add(layer: Any, _: Any, gradient: Tensor) -> None:
        rows, (outputs, inputs) = as_rows(gradient), dense_weight(layer).shape
        product = rows.float().square().sum(0) if outputs > max(2 * inputs, _FULL_OUTPUTS) else outer_sum(rows, rows)
        sums[layer] = sums[layer].add_(product) if layer in sums else product

    _backward_passes(model, layers, add, windows.split(1), seed, step)
    return sums


def _through_experts(module: Any, x: Tensor, ids: Tensor, gates: Tensor, gradient: Tensor) -> list[Tensor]:
    """For each expert, the summed squares of the gradients at its two products, and of the gates within those."""
    (up, down), bias = (dense_stack(module, name).detach() for name in stack_names(module)), biases(module)[0]
    x, gradient, activation = (
        x.reshape(-1, x.shape[-1]),
        gradient.reshape(-1, gradient.shape[-1]),
        activation_of(module),
    )
    sums = [x.new_zeros(len(up), size, dtype=torch.float32) for size in (up.shape[1], down.shape[1], 1)]
    for expert in range(len(up)):
        token, slot = (ids == expert).nonzero(as_tuple=True)
        weights = gates[token, slot, None]
        at_down = (gradient[token] * weights).to(x.dtype)
        z = F.linear(x[token], up[expert], None if bias is None else bias[expert]).detach().requires_grad_()
        with torch.enable_grad():
            (at_up,) = torch.autograd.grad(activation(z.clone()), z, at_down @ down[expert])
        for total, rows in zip(sums, (at_up, at_down, weights), strict=True):
            total[expert] = rows.float().square().sum(0)
    return sums


def _expert_means(totals: Sequence[Tensor], tokens: int) -> list[Tensor]:
    """All experts write to one stream, so down's prior has a value for each output. Up's has one for all."""
    (up, down, gates), share = totals, _PRIOR_TOKENS / tokens
    priors = up.sum(0).mean(), down.sum(0)
    return [
        (sums + share * prior) / (gates + share * gates.sum()) for sums, prior in zip((up, down), priors, strict=True)
    ]


def output_costs(
    model: Any,
    modules: Sequence[Any],
    blocks: Sequence[nn.Module],
    load: Callable[[nn.Module], None],
    windows: Tensor,
    seed: int,
    step: Step,
) -> Mapping[Any, list[Tensor]]:
    """The mean of g² at each output: [outputs] for a linear layer, and [experts, outputs] for each stack of experts.

    An embedding's error lies along its rows, so it gets the mean of g gᵀ, as a Hessian. Only one of the `blocks` need
    be in memory at a time: each is brought by `load`, and runs again on the way back.
    """
    sums: dict[Any, list[Tensor]] = {}
    owners = {module: block for block in blocks for module in block.modules()}

    def add(module: Any, arguments: Sequence[Any], gradient: Tensor) -> None:
        if is_experts(module):
            load(owners[module])
            x, ids, gates = arguments
            found = _through_experts(module, x, ids, gates, gradient)
        else:
            rows = gradient.reshape(-1, gradient.shape[-1]).float()
            found = [rows.T @ rows if isinstance(module, nn.Embedding) else rows.square().sum(0)]
        sums[module] = list(map(torch.add, sums[module], found)) if module in sums else found

    def twice(block: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        def run() -> Any:
            load(block)
            return forward(*args, **kwargs)

        return checkpoint(run, use_reentrant=False, preserve_rng_state=False)

    tokens = _CPU_BATCH_TOKENS if model.device.type == "cpu" else _GPU_BATCH_TOKENS
    with contextlib.ExitStack() as undo:
        for block in blocks:
            undo.enter_context(diverted(block, twice))
        _backward_passes(model, modules, add, windows.split(max(tokens // windows.shape[1], 1)), seed, step)
    count = windows.numel()
    return {m: _expert_means(found, count) if is_experts(m) else [found[0] / count] for m, found in sums.items()}
