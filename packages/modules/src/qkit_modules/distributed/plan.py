"""Splits a whole model by the plan that transformers gives its architecture."""

import re
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ParallelStyle, parallelize_module

from ..formats.base import part_shape
from ..layers import Experts
from .experts import ExpertParallel
from .linear import ColwiseParallel, RowwiseParallel
from .split import check_mesh, with_summed_gradient

Model = TypeVar("Model", bound=nn.Module)


class _SharedByHeads(ParallelStyle):
    """A whole module that each rank applies to its own heads, such as a norm of queries."""

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        kept: dict[str, Any] = {}

        # Not hooks on the parameters, which would be lost when FSDP replaces them.
        def before(module: Any, _: Any) -> None:
            kept.update({name: p for name, p in module._parameters.items() if p is not None})
            module._parameters.update({name: with_summed_gradient(p, device_mesh) for name, p in kept.items()})

        def after(module: Any, *_: Any) -> None:
            module._parameters.update(kept)
            kept.clear()

        module.register_forward_pre_hook(before)
        module.register_forward_hook(after, always_call=True)
        return module


class _RotaryKey(ParallelStyle):
    """DeepSeek's latent projection stays whole. Its last `width` outputs go straight to every rank's heads."""

    def __init__(self, width: int) -> None:
        self.width = width

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        def after(_: Any, __: Any, y: Tensor) -> Tensor:
            latent, key = y.tensor_split([y.shape[-1] - self.width], -1)
            return torch.cat([latent, with_summed_gradient(key, device_mesh)], -1)

        module.register_forward_hook(after)
        return module


# By transformers' names, from the module's parent.
_STYLES: dict[str, Callable[[Any], ParallelStyle]] = {
    "colwise": lambda _: ColwiseParallel(),
    "colwise_gather_output": lambda _: ColwiseParallel(output_layouts=Replicate()),
    "rowwise": lambda _: RowwiseParallel(),
    "rowwise_split_input": lambda _: RowwiseParallel(input_layouts=Replicate()),
    "replicated_with_grad_allreduce": lambda _: _SharedByHeads(),
    "mla_kv_a_proj": lambda parent: _RotaryKey(parent.config.qk_rope_head_dim),
}
_STACKS = "moe_tp_experts"
_LEFT_WHOLE = None, "replicate", "embedding_colwise", "embedding_rowwise", "moe_identity_expert", _STACKS


def _pattern(name: str) -> str:
    return ".".join("*" if re.fullmatch(r"\d+", part) else part for part in name.split("."))


def styles_of(model: Any) -> dict[str, Any]:
    """The style of each module that takes part, by its name."""
    plan, heads = dict[str, str](), []
    for name, module in model.named_modules():
        if hasattr(type(module), "tp_plan"):
            plan |= {_pattern(f"{name}.{key}".lstrip(".")): kind for key, kind in (module.tp_plan or {}).items()}
            heads.append(module.get_output_embeddings())
    styles: dict[str, Any] = {}
    for name, module in model.named_modules():
        kind = plan.get(_pattern(name))
        if isinstance(module, Experts):
            styles[name] = ExpertParallel(same_tokens=True)
            continue
        if kind in _STYLES and module not in heads:
            styles[name] = _STYLES[kind](model.get_submodule(name.rpartition(".")[0]))
        elif kind not in _LEFT_WHOLE and module not in heads:
            raise ValueError(f"{name} must have one of the styles {', '.join(_STYLES)} in tp_plan, got {kind!r}")
        for key, _ in module.named_parameters(name, recurse=False):
            if kind != _STACKS and plan.get(_pattern(key)) not in _LEFT_WHOLE:
                raise ValueError(f"tp_plan must split only layers, got the parameter {key}: use parallelize_module")
    return styles


def _check(model: nn.Module, name: str, style: Any, ranks: int) -> None:
    module, parent = model.get_submodule(name), model.get_submodule(name.rpartition(".")[0])
    keeps_heads_apart = isinstance(style, ColwiseParallel) and not style.output_layouts[0].is_replicate()
    if keeps_heads_apart and "Attention" in type(parent).__name__:
        for key in ("num_attention_heads", "num_key_value_heads"):
            if (heads := getattr(getattr(parent, "config", None), key, None)) and heads % ranks:
                raise ValueError(f"{key} must be a multiple of the {ranks} ranks, got {heads}")
    if isinstance(style, ColwiseParallel | RowwiseParallel) and isinstance(module, nn.Linear):
        part_shape((module.out_features, module.in_features), style.axis, ranks)
    if isinstance(style, ColwiseParallel | RowwiseParallel | ExpertParallel):
        style._check(module, ranks)


def parallelize(model: Model, mesh: DeviceMesh) -> Model:
    """Splits a transformers model in place: linear layers as its `tp_plan` says, and packed experts by expert.

    Every rank must pass the same model, and later the same inputs; each gets the whole output. Embeddings, the output
    head and experts that are not packed stay whole. The parts go to the mesh's device, and the rest stays where it is.

    Raises:
        ValueError: A layer cannot be split over this many ranks. The model is unchanged.
    """
    check_mesh(mesh)
    if not (styles := styles_of(model)):
        kind = type(model).__name__
        raise ValueError(f"model must have a tp_plan or packed experts, but {kind} has neither: use parallelize_module")
    for name, style in styles.items():
        try:
            _check(model, name, style, mesh.size())
        except (TypeError, ValueError) as error:
            raise ValueError(f"cannot split {name}: {error}") from None
    for name, style in styles.items():
        parallelize_module(model.get_submodule(name), mesh, style, src_data_rank=None)
    return model
