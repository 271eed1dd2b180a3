"""Decides which of a model's layers can be packed, by looking and by a trial run, and in which format."""

import contextlib
import math
import warnings
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from transformers.pytorch_utils import Conv1D

from ..formats import WeightFormat
from ..generation.sampling import continue_tokens
from ..hf.experts import dense_stack, is_experts, is_packable, stack_names
from ..hf.structure import decoder_blocks, dense_weight, is_causal, is_linear, run_briefly
from ..quantize.recipe import Choice, Recipe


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
    """Notes which layers' weights are touched from outside them, which are plain products, and which share inputs."""

    def __init__(self, layers: list[Any]) -> None:
        super().__init__()
        self.owners = {id(layer.weight): layer for layer in layers}
        self.running: nn.Module | None = None
        self.touched: set[nn.Module] = set()
        self.is_product: dict[nn.Module, bool] = {}
        self.inputs: dict[nn.Module, nn.Module] = {}
        self.last: tuple[Any, int, nn.Module] | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Asking where a weight is does no harm: a packed layer has a `weight` too.
        if self.running is None and getattr(func, "__self__", None) is not Tensor.device:
            self.touched.update(self.owners[id(x)] for x in tree_leaves((args, kwargs)) if id(x) in self.owners)
        return func(*args, **kwargs or {})

    def enter(self, layer: nn.Module, args: Any) -> None:
        self.running = layer
        if args and isinstance(x := args[0], Tensor) and not x.is_inference():
            if self.last is None or self.last[0] is not x or self.last[1] != x._version:
                self.last = x, x._version, layer
            self.inputs.setdefault(layer, self.last[2])

    def leave(self, layer: Any, args: Any, output: Any) -> None:
        is_product = (
            len(args) == 1 and isinstance(output, Tensor) and args[0].dtype == output.dtype == layer.weight.dtype
        )
        if is_product and type(layer) not in (nn.Linear, Conv1D):
            expected = F.linear(args[0], dense_weight(layer), layer.bias)
            is_product = output.shape == expected.shape and bool((output - expected).norm() <= 0.01 * expected.norm())
        self.is_product[layer], self.running = is_product and self.is_product.get(layer, True), None


def _trial_run(model: Any, layers: list[Any]) -> _Trial:
    """A prompt and one more token, since some models take another path once they have a cache."""
    trial = _Trial(layers)

    def watch(*_: Any) -> None:
        trial.__enter__()

    with contextlib.ExitStack() as hooks:
        embeddings = model.get_input_embeddings()  # which may use the head's weight
        hooks.enter_context(embeddings.register_forward_pre_hook(trial.enter))
        hooks.enter_context(embeddings.register_forward_hook(lambda *_: setattr(trial, "running", None)))
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(trial.enter))
            hooks.enter_context(layer.register_forward_hook(trial.leave))
        hooks.enter_context(model.register_forward_pre_hook(watch))
        hooks.enter_context(model.register_forward_hook(lambda *_: trial.__exit__(None, None, None), always_call=True))
        if is_causal(model):
            continue_tokens(model, torch.arange(1, 5)[None], 2, lambda logits: logits.argmax(-1))
        else:
            run_briefly(model)
    return trial


@dataclass(frozen=True)
class Plan:
    """What will be quantized and what will not.

    Attributes:
        formats: By the name of each linear layer or stack of experts.
        dense: By the name of each matrix that stays as it is, the reason.
        blocks: The decoder blocks, and the output head if it is quantized.
        inputs: For a linear layer, the first of those that read the same tensor.
        sizes: The number of weights in each of `formats`.
        choices: For those whose width is yet to be chosen. Until then their format only stands in.
        ignored: By each pattern that asks in vain for layers to be quantized, the reason.
    """

    formats: dict[str, WeightFormat]
    dense: dict[str, str]
    blocks: list[nn.Module]
    inputs: dict[nn.Module, nn.Module]
    sizes: dict[str, int] = field(default_factory=dict)
    choices: dict[str, Choice] = field(default_factory=dict)
    ignored: dict[str, str] = field(default_factory=dict)

    @property
    def calibrates(self) -> bool:
        return any(format.calibrates for format in self.formats.values())

    def bytes_by_width(self, name: str) -> dict[int, int]:
        """For one of `choices`."""
        choice, shape = self.choices[name], self.formats[name].shape
        return {width: stored_bytes(choice.format(shape, width), self.sizes[name]) for width in choice.widths}


def stored_bytes(format: WeightFormat, weights: int) -> int:
    """Of a matrix, or of a stack with that many weights in all."""
    experts = weights // math.prod(format.shape)
    tensors = format.stored_stack(experts) if experts > 1 else format.stored()
    return sum(tensor.nbytes for tensor in (tensors | format.constants()).values())


_BY_RECIPE = "left out by --include, --exclude or the recipe"
_TOO_SMALL = "too small: packed, it would take more than 16 bits a weight"


def _plan_experts(owner: str, module: Any, recipe: Recipe) -> dict[str, WeightFormat] | str:
    """The formats of both its stacks, or why it stays dense."""
    if not is_packable(module):
        return "these experts do more than two products and an activation"
    formats = {}
    for name in stack_names(module):
        stack = dense_stack(module, name)
        if (format := recipe.format_for(f"{owner}.{name}", (stack.shape[1], stack.shape[2]))) is None:
            return _BY_RECIPE
        if not format.stacks:
            return f"format {format.name} cannot hold experts"
        if sum(tensor.nbytes for tensor in format.stored_stack(len(stack)).values()) >= 2 * stack.numel():
            return _TOO_SMALL
        formats[f"{owner}.{name}"] = format
    return formats


def plan_model(model: Any, recipe: Recipe, sized: bool = False) -> Plan:
    blocks, head = decoder_blocks(model), model.get_output_embeddings()
    inside = {module for block in blocks for module in block.modules()}
    layers = {name: m for name, m in model.named_modules() if is_linear(m) and (m in inside or m is head)}
    trial = _trial_run(model, list(layers.values()))
    uses = Counter(id(p) for _, p in model.named_parameters(remove_duplicate=False))
    routers = _routers(inside)

    def objection(owner: str, module: Any, parameter: Tensor) -> str | None:
        if isinstance(module, nn.Embedding):
            return "embeddings are not quantized"
        if module is head and not recipe.names(owner):
            return "the output head is quantized only if a pattern names it"
        if module not in inside and module is not head:
            return "outside the decoder blocks"
        if not is_linear(module) or parameter is not module.weight:
            is_stack = any(parameter is stack for stack in _stacks(module))
            return "experts outside transformers' experts interface" if is_stack else "not the weight of a linear layer"
        if uses[id(parameter)] > 1 and module is not head:
            return "its weight is shared with another layer"
        if module in routers:
            return "it routes tokens to experts"
        if module in trial.touched:
            return "the model reads its weight directly"
        if not trial.is_product.get(module, type(module) in (nn.Linear, Conv1D)):
            return "it does more than a matrix product"
        return None

    def decision(owner: str, module: Any, parameter: Tensor) -> dict[str, WeightFormat] | str:
        if is_experts(module) and module in inside:
            return _plan_experts(owner, module, recipe)
        if reason := objection(owner, module, parameter):
            return reason
        out_features, in_features = dense_weight(module).shape
        if (format := recipe.format_for(owner, (out_features, in_features))) is None:
            return _BY_RECIPE
        return {owner: format} if format.nbytes < 2 * parameter.numel() else _TOO_SMALL

    plan = Plan({}, {}, blocks, trial.inputs)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        is_matrix = sum(size > 1 for size in parameter.shape) > 1 and not name.endswith("bias")
        if is_matrix or name.removesuffix(".weight") in layers:
            owner = name.rpartition(".")[0]
            if isinstance(decided := decision(owner, model.get_submodule(owner), parameter), str):
                plan.dense[name.removesuffix(".weight")] = decided
            else:
                plan.formats.update(decided)
                plan.sizes[name.removesuffix(".weight")] = parameter.numel()
    plan.choices.update({name: choice for name in plan.formats if (choice := recipe.choice_for(name, sized))})
    recipe.check_names([*plan.formats, *plan.dense])
    if not plan.formats:
        raise ValueError(f"model has no layer that can be quantized ({'; '.join(dict.fromkeys(plan.dense.values()))})")
    if plan.calibrates and not is_causal(model):
        kind = type(model).__name__
        raise ValueError(
            f"model must be a causal language model to be calibrated, got a {kind}: choose a format such as nf4"
        )
    for pattern, name in recipe.fruitless(
        plan.formats, [name for name, why in plan.dense.items() if why != _BY_RECIPE]
    ):
        plan.ignored[pattern] = f"it does nothing, since all that it matches stays dense ({name}: {plan.dense[name]})"
        warnings.warn(f"pattern {pattern!r}: {plan.ignored[pattern]}", stacklevel=2)
    plan.blocks.extend(module for name, module in layers.items() if module is head and name in plan.formats)
    return plan
