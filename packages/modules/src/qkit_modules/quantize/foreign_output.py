"""Writes a finished run as another tool's checkpoint, under the source's names."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from ..checkpoints.foreign.base import Container
from ..checkpoints.names import SourceNames
from ..hf.experts import dense_stack, is_experts
from ..hf.opened import Opened
from ..hf.tensor_files import write_weights
from .passes.state import Run
from .plan import Plan

_HEADER_BYTES = 640  # for the four tensors of one matrix


def check_plan(model: Any, plan: Plan) -> int:
    """Returns how many more bytes the headers take, since each expert is stored apart."""
    modules, extra = dict(model.named_modules()), 0
    for name in plan.formats.keys() - modules.keys():
        owner, _, part = name.rpartition(".")
        module = modules[owner]
        if not is_experts(module) or getattr(module, "has_bias", False) or not getattr(module, "is_concatenated", True):
            raise ValueError(f"{owner} must be plain experts with no bias for this format: leave it out with --exclude")
        extra += _HEADER_BYTES * len(dense_stack(module, part)) * part.count("_")
    return extra


def _experts_names(module: Any, name: str, keys: Sequence[str]) -> list[Sequence[str]]:
    """For each expert, those of its gate and its up, or of its one matrix. The source may have had them stacked."""
    part = name.rpartition(".")[2]
    experts, kinds, owner = len(dense_stack(module, part)), part.split("_")[:-1], keys[0].rpartition(".")[0]
    names = [key.removesuffix(".weight") for key in keys]
    if len(keys) != experts * len(kinds):
        names = [f"{owner}.{i}.{kind}_proj" for i in range(experts) for kind in kinds]
    return [names[i : i + len(kinds)] for i in range(0, len(names), len(kinds))]


def write_folder(folder: Path, container: Container, opened: Opened, run: Run, keys: Sequence[str] | None) -> Any:
    """Writes the weights, and returns the `quantization_config`."""
    modules, plan = dict(run.model.named_modules()), run.plan
    packed = {key for name in plan.formats for key in (name, f"{name}.weight", f"{name}.bias")}
    names = SourceNames(opened, keys, packed)

    def layers() -> Iterator[Mapping[str, Tensor]]:
        for name, weight in (pair for block in run.blocks() for pair in block.items()):
            if name not in modules:
                own = _experts_names(modules[name.rpartition(".")[0]], name, names.left_out.get(name, [name]))
                yield container.folder_tensors(weight, own)
                continue
            bias = {"bias": opened.stored[f"{name}.bias"]} if f"{name}.bias" in opened.sources else {}
            key, *others = names.left_out.get(f"{name}.weight", [name])
            weight = dataclasses.replace(weight, tensors=weight.tensors | bias)
            yield container.folder_tensors(weight, name if others else key.removesuffix(".weight"))

    shapes = names.shapes | {key: tensor.to("meta") for batch in layers() for key, tensor in batch.items()}
    write_weights(folder, shapes, itertools.chain(layers(), names.batches(run.norms())))
    head = next((name for name in plan.formats if modules.get(name) is run.model.get_output_embeddings()), "")
    others = [(format, plan.sizes[name]) for name, format in plan.formats.items() if name != head]
    return container.folder_config(others, plan.formats.get(head))
