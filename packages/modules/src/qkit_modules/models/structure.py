"""Finds a model's decoder blocks, and which of their layers can be swapped, by looking and by a trial run."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from transformers.pytorch_utils import Conv1D

from ..formats import WeightFormat
from .sampling import continue_tokens


def is_linear(module: object) -> bool:
    return isinstance(module, nn.Linear | Conv1D)


def dense_weight(layer: Any) -> Tensor:
    """[out_features, in_features]; GPT-2's Conv1D stores the transpose."""
    return layer.weight.T if isinstance(layer, Conv1D) else layer.weight


def decoder_blocks(model: Any) -> nn.ModuleList:
    """Of the lists of modules that run on text, the one with the most weights. A vision tower may be larger."""
    lists, ran = [module for module in model.modules() if isinstance(module, nn.ModuleList)], set()
    with contextlib.ExitStack() as hooks, torch.no_grad():
        for block in {block for blocks in lists for block in blocks if block is not None}:
            hooks.enter_context(block.register_forward_pre_hook(lambda block, _: ran.add(block)))
        model(torch.arange(1, 5, device=model.device)[None], use_cache=False)
    if not (lists := [blocks for blocks in lists if ran.intersection(blocks)]):
        raise ValueError(f"model must have a list of decoder blocks, but {type(model).__name__} runs no nn.ModuleList")
    return max(lists, key=lambda blocks: sum(p.numel() for p in blocks.parameters()))


def _stacks(module: nn.Module) -> list[Tensor]:
    """The module's own weights that are a matrix per expert."""
    return [] if "Conv" in type(module).__name__ else [p for p in module.parameters(recurse=False) if p.dim() == 3]


def _routers(modules: Iterable[nn.Module]) -> set[nn.Module]:
    """Layers with an output per expert that stand beside the experts, bare or alone in a wrapper."""
    found = set()
    for parent in modules:
        counts = {len(stack) for child in parent.children() for stack in _stacks(child)}
        for child in parent.children() if counts else ():
            layers = [module for module in child.modules() if is_linear(module)]
            if len(layers) == 1 and len(dense_weight(layers[0])) in counts:
                found.add(layers[0])
    return found


class _Trial(TorchFunctionMode):
    """Notes which layers' weights are touched from outside them, and which layers are plain products."""

    def __init__(self, layers: list[Any]) -> None:
        super().__init__()
        self.owners = {id(layer.weight): layer for layer in layers}
        self.running: nn.Module | None = None
        self.touched: set[nn.Module] = set()
        self.plain: dict[nn.Module, bool] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Asking where a weight is does no harm: a packed layer has a `weight` too.
        if self.running is None and getattr(func, "__self__", None) is not Tensor.device:
            self.touched.update(self.owners[id(x)] for x in tree_leaves((args, kwargs)) if id(x) in self.owners)
        return func(*args, **kwargs or {})

    def enter(self, layer: nn.Module, args: Any) -> None:
        self.running = layer

    def leave(self, layer: Any, args: Any, output: Any) -> None:
        plain = len(args) == 1 and isinstance(output, Tensor) and args[0].dtype == output.dtype == layer.weight.dtype
        if plain and type(layer) not in (nn.Linear, Conv1D):
            expected = F.linear(args[0], dense_weight(layer), layer.bias)
            plain = output.shape == expected.shape and bool((output - expected).norm() <= 0.01 * expected.norm())
        self.plain[layer], self.running = plain and self.plain.get(layer, True), None


def _trial_run(model: Any, layers: list[Any]) -> _Trial:
    """A prompt and one more token, since some models take another path once they have a cache."""
    trial = _Trial(layers)

    def watch(*_: Any) -> None:
        trial.__enter__()

    with contextlib.ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(trial.enter))
            hooks.enter_context(layer.register_forward_hook(trial.leave))
        hooks.enter_context(model.register_forward_pre_hook(watch))
        hooks.enter_context(model.register_forward_hook(lambda *_: trial.__exit__(None, None, None), always_call=True))
        continue_tokens(model, torch.arange(1, 5)[None], 2, lambda logits: logits.argmax(-1))
    return trial


@dataclass(frozen=True)
class Plan:
    """What will be quantized and what will not.

    Attributes:
        formats: By layer name.
        dense: By the name of each matrix that stays as it is, the reason.
    """

    formats: dict[str, WeightFormat]
    dense: dict[str, str]


def plan_model(model: Any, format_for: Callable[[tuple[int, int]], WeightFormat]) -> Plan:
    inside = set(decoder_blocks(model).modules())
    layers = {name: module for name, module in model.named_modules() if is_linear(module) and module in inside}
    trial = _trial_run(model, list(layers.values()))
    uses = Counter(id(p) for _, p in model.named_parameters(remove_duplicate=False))
    routers = _routers(inside)

    def objection(module: Any, parameter: Tensor) -> str | None:
        if isinstance(module, nn.Embedding) or module is model.get_output_embeddings():
            return "embeddings and the output head are not quantized"
        if module not in inside:
            return "outside the decoder blocks"
        if not is_linear(module) or parameter is not module.weight:
            is_stack = any(parameter is stack for stack in _stacks(module))
            return "stacked experts are not quantized" if is_stack else "not the weight of a linear layer"
        out_features, in_features = dense_weight(module).shape
        if uses[id(parameter)] > 1:
            return "its weight is shared with another layer"
        if module in routers:
            return "it routes tokens to experts"
        if module in trial.touched:
            return "the model reads its weight directly"
        if not trial.plain.get(module, type(module) in (nn.Linear, Conv1D)):
            return "it does more than a matrix product"
        if format_for((out_features, in_features)).nbytes >= 2 * parameter.numel():
            return "too small: packed, it would take more than 16 bits a weight"
        return None

    plan = Plan({}, {})
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if sum(size > 1 for size in parameter.shape) > 1 or name.removesuffix(".weight") in layers:
            owner = name.rpartition(".")[0]
            if reason := objection(model.get_submodule(owner), parameter):
                plan.dense[name.removesuffix(".weight")] = reason
            else:
                out_features, in_features = dense_weight(layers[owner]).shape
                plan.formats[owner] = format_for((out_features, in_features))
    return plan
