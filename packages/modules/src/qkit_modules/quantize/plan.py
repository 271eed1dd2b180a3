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
from ..hf.experts import dense_stack, parameter_name, stack_names
from ..hf.structure import (
    decoder_blocks,
    dense_weight,
    is_causal,
    is_linear,
    multiplier_of,
    reads_weight_in_code,
    run_briefly,
)
from .ends import BY_RECIPE, TOO_SMALL, End, Packing, plan_ends
from .recipe import Choice, Recipe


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


def _tables(model: Any, inside: set[nn.Module]) -> dict[str, Any]:
    """The embeddings of tokens: the model's input, and others with nearly as many rows, such as one for each layer."""
    rows = len(model.get_input_embeddings().weight)
    found = ((name, m) for name, m in model.named_modules() if isinstance(m, nn.Embedding) and m not in inside)
    return {name: module for name, module in found if 0.9 * rows <= len(module.weight) <= rows}


class _Trial(TorchFunctionMode):
    """Notes which layers' weights are touched from outside them, which layers are plain, and which share inputs."""

    def __init__(self, layers: list[Any]) -> None:
        super().__init__()
        self.weights = {id(layer.weight) for layer in layers}
        self.running: nn.Module | None = None
        self.touched: set[int] = set()  # by the id of the weight, which two layers may share
        self.is_plain: dict[nn.Module, bool] = {}
        self.inputs: dict[nn.Module, nn.Module] = {}
        self.last: tuple[Any, int, nn.Module] | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Asking where a weight is does no harm: a packed layer has a `weight` too.
        if self.running is None and getattr(func, "__self__", None) is not Tensor.device:
            self.touched |= self.weights & set(map(id, tree_leaves((args, kwargs))))
        return func(*args, **kwargs or {})

    def enter(self, layer: nn.Module, args: Any) -> None:
        self.running = layer
        if args and isinstance(x := args[0], Tensor) and not x.is_inference():
            if self.last is None or self.last[0] is not x or self.last[1] != x._version:
                self.last = x, x._version, layer
            self.inputs.setdefault(layer, self.last[2])

    def leave(self, layer: Any, args: Any, output: Any) -> None:
        is_plain = len(args) == 1 and isinstance(output, Tensor) and output.dtype == layer.weight.dtype
        if is_table := isinstance(layer, nn.Embedding):
            is_plain = is_plain and layer.max_norm is None and args[0].dtype in (torch.int32, torch.int64)
        else:
            is_plain = is_plain and args[0].dtype == output.dtype
        if is_plain and type(layer) not in (nn.Linear, Conv1D):
            if is_table:
                expected = layer.weight[args[0].clamp(0, len(layer.weight) - 1)] * multiplier_of(layer)
            else:
                expected = F.linear(args[0], dense_weight(layer), layer.bias)
            is_plain = output.shape == expected.shape and bool((output - expected).norm() <= 0.01 * expected.norm())
        self.is_plain[layer], self.running = is_plain and self.is_plain.get(layer, True), None


def _trial_run(model: Any, layers: list[Any]) -> _Trial:
    """A prompt and one more token, since some models take another path once they have a cache."""
    trial = _Trial(layers)

    def watch(*_: Any) -> None:
        trial.__enter__()

    with contextlib.ExitStack() as hooks:
        embeddings = model.get_input_embeddings()  # which may use the head's weight
        if embeddings not in layers:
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


@dataclass
class Plan:
    """What will be quantized and what will not.

    Attributes:
        formats: By the name of each linear layer or stack of experts.
        dense: By the name of each matrix that stays as it is, the reason.
        blocks: The decoder blocks, and the output head if it is quantized.
        tables: What is packed by itself: embeddings, and layers outside the blocks, such as a vision tower's.
        tied: The name of the embeddings that are packed as the head too, if they are.
        uncalibrated: Ends that need no calibration of their own, but use the layers' if those have one.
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
    tables: dict[str, Any] = field(default_factory=dict)
    tied: str | None = None
    uncalibrated: set[str] = field(default_factory=set)

    @property
    def calibrates(self) -> bool:
        return any(format.calibrates for name, format in self.formats.items() if name not in self.uncalibrated)

    def bytes_by_width(self, name: str) -> dict[int, int]:
        """For one of `choices`."""
        choice, shape = self.choices[name], self.formats[name].shape
        formats = {width: choice.format(shape, width) for width in choice.widths}
        stored = {width: empty_tensors(each, self.sizes[name]) | each.constants() for width, each in formats.items()}
        return {width: sum(tensor.nbytes for tensor in tensors.values()) for width, tensors in stored.items()}


def empty_tensors(format: WeightFormat, weights: int) -> dict[str, Tensor]:
    """Of a matrix, or of a stack with that many weights in all."""
    experts = weights // math.prod(format.shape)
    return format.stored_stack(experts) if experts > 1 else format.stored()


def _plan_experts(owner: str, module: Any, recipe: Recipe) -> dict[str, WeightFormat] | str:
    """The formats of all its stacks, or why it stays dense."""
    formats = {}
    for name in stack_names(module):
        stack = dense_stack(module, name)
        if (format := recipe.format_for(f"{owner}.{name}", (stack.shape[1], stack.shape[2]))) is None:
            return BY_RECIPE
        if not format.stacks:
            return f"format {format.name} cannot hold experts"
        format = format.for_gates_and_ups(len(stack)) if name == "gate_up_proj" else format
        if sum(tensor.nbytes for tensor in format.stored_stack(len(stack)).values()) >= 2 * stack.numel():
            return TOO_SMALL
        formats[f"{owner}.{name}"] = format
    return formats


def _check(model: Any, plan: Plan, recipe: Recipe, packed: list[str]) -> None:
    recipe.check_names([*packed, *plan.dense])
    if not plan.formats:
        raise ValueError(f"model has no layer that can be quantized ({'; '.join(dict.fromkeys(plan.dense.values()))})")
    if plan.calibrates and not is_causal(model):
        kind = type(model).__name__
        raise ValueError(
            f"model must be a causal language model to be calibrated, got a {kind}: choose a format such as nf4"
        )
    for pattern, name in recipe.fruitless(packed, [name for name, why in plan.dense.items() if why != BY_RECIPE]):
        plan.ignored[pattern] = f"it does nothing, since all that it matches stays dense ({name}: {plan.dense[name]})"
        warnings.warn(f"pattern {pattern!r}: {plan.ignored[pattern]}", stacklevel=3)


def plan_model(model: Any, recipe: Recipe, sized: bool = False, runs: bool = True) -> Plan:
    """With `sized`, a size is to decide the widths. Unless it `runs`, the model needs no weights, and gets no trial."""
    blocks, head, table = decoder_blocks(model, runs), model.get_output_embeddings(), model.get_input_embeddings()
    inside = {module for block in blocks for module in block.modules()}
    layers = {name: m for name, m in model.named_modules() if is_linear(m) and (m in inside or m is head)}
    tables = _tables(model, inside)
    others = [name for name, module in layers.items() if module is not head]
    outside = ((name, m) for name, m in model.named_modules() if is_linear(m) and name not in layers)
    asked = {name: module for name, module in outside if recipe.singles_out(name, others)}
    read_in_code = {module for name, module in asked.items() if reads_weight_in_code(model, name)}
    trial = _trial_run(model, [*layers.values(), *tables.values()]) if runs else _Trial([])
    uses = Counter(id(p) for _, p in model.named_parameters(remove_duplicate=False))
    routers, is_tied = _routers(inside), is_linear(head) and head.weight is table.weight

    def objection(module: Any, parameter: Tensor) -> str | None:
        is_table = module in tables.values()
        if module not in inside and module is not head and not is_table and module not in asked.values():
            return "outside the decoder blocks"
        if not (is_linear(module) or is_table) or parameter is not module.weight:
            return "not the weight of a linear layer"
        if uses[id(parameter)] > 1 + (is_tied and module is table) and module is not head:
            return "its weight is shared with another layer"
        if module in routers:
            return "it routes tokens to experts"
        if id(parameter) in trial.touched or module in read_in_code:
            return "the model reads its weight directly"
        if not trial.is_plain.get(module, type(module) in (nn.Linear, Conv1D) or not runs):
            return f"it does more than a {'lookup' if is_table else 'matrix product'}"
        return None

    ends = {
        module: End(name, (*dense_weight(module).shape,), objection(module, module.weight))
        for name, module in (tables | {name: m for name, m in layers.items() if m is head}).items()
    }
    tied_to = ends.get(table) if is_tied else None
    packings = plan_ends(recipe, [ends[module] for module in tables.values()], ends.get(head), tied_to, others)
    plan = Plan({}, {}, blocks, trial.inputs)

    def decision(owner: str, module: Any, parameter: Tensor) -> dict[str, WeightFormat] | str:
        if module in inside and stack_names(module):
            return _plan_experts(owner, module, recipe)
        if owner in packings and parameter is module.weight:
            return {owner: packing.format} if isinstance(packing := packings[owner], Packing) else packing or {}
        if reason := objection(module, parameter):
            return reason
        if module in ends:
            return "it is another name for the same layer"
        out_features, in_features = dense_weight(module).shape
        if (format := recipe.format_for(owner, (out_features, in_features))) is None:
            return BY_RECIPE
        return {owner: format} if format.nbytes < 2 * parameter.numel() else TOO_SMALL

    for name, parameter in model.named_parameters(remove_duplicate=False):
        is_matrix = sum(size > 1 for size in parameter.shape) > 1 and not name.endswith("bias")
        if is_matrix or name.removesuffix(".weight") in layers:
            module = model.get_submodule(owner := name.rpartition(".")[0])
            if isinstance(decided := decision(owner, module, parameter), str):
                plan.dense[name.removesuffix(".weight")] = decided
            elif decided:
                plan.formats.update(decided)
                for key in decided:
                    part = key.removeprefix(f"{owner}.")
                    plan.sizes[key] = (parameter if key == owner else dense_stack(module, part)).numel()
    weights = {name.removesuffix(".weight"): p.numel() for name, p in model.named_parameters(remove_duplicate=False)}
    plan.dense = dict(sorted(plan.dense.items(), key=lambda item: -weights[item[0]]))  # a report names the first few
    own = {name: each for name, each in packings.items() if isinstance(each, Packing) and not each.by_rule}
    blind = {name for name in plan.formats if name in asked or parameter_name(name) != name}  # no text measures them
    for name in [name for name in plan.formats if name not in blind]:
        if choice := (own[name].choice if sized else None) if name in own else recipe.choice_for(name, sized):
            is_usual = type(choice.format(plan.formats[name].shape, choice.tried)) is type(plan.formats[name])
            plan.choices.update({name: choice} if is_usual else {})
    if plan.formats.keys() - own.keys() or not is_causal(model):
        plan.uncalibrated.update(own, asked.keys() & blind)
    sharing = [name for name, packing in packings.items() if packing is None]
    plan.tied = tied_to.name if tied_to and sharing else None
    plan.tables.update({name: m for name, m in (tables | asked).items() if name in plan.formats and name != plan.tied})
    plan.blocks.extend([head] if sharing or (head in ends and ends[head].name in plan.formats) else [])
    _check(model, plan, recipe, [*plan.formats, *sharing])
    return plan
