"""Gathers a finished run's layers for its checkpoint."""

import itertools
from collections.abc import Container, Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from ..formats import WeightFormat
from ..hf.experts import parameter_name
from ..hf.opened import Opened
from ..hf.swap import state_of
from ..hf.tensor_files import write_weights
from .passes.state import Run
from .plan import Plan


def dense_names(opened: Opened, plan: Plan, replaced: Container[str]) -> dict[str, str]:
    """For each of the source's tensors that is kept, its name. A tied one has the first name that still holds it."""
    head, names = opened.model.get_output_embeddings(), dict[str, str]()
    gone = [f"{name}.weight" for name, module in opened.model.named_modules() if module is head and plan.tied]
    left_out = {*gone, *map(parameter_name, plan.formats)}
    for name, source in opened.sources.items():
        if name not in replaced and name not in left_out:
            names.setdefault(source, name)
    return names


def write_tensors(folder: Path, opened: Opened, run: Run) -> None:
    """The packed and the tuned tensors from the work folder, and the others as the source stored them."""

    def new() -> Iterator[Mapping[str, Tensor]]:
        yield from (state_of(run.model, block) for block in run.blocks())
        yield {name: t.to(opened.stored.shapes[opened.sources[name]].dtype) for name, t in run.norms().items()}

    shapes = {name: tensor.to("meta") for batch in new() for name, tensor in batch.items()}
    names = dense_names(opened, run.plan, shapes)
    old = ({names[key]: t for key, t in batch.items()} for batch in opened.stored.batches(names))
    shapes |= {name: opened.stored.shapes[source] for source, name in names.items()}
    write_weights(folder, shapes, itertools.chain(new(), old))


def summary(run: Run) -> tuple[dict[str, WeightFormat], dict[str, dict[str, Any]]]:
    """Each packed layer's format, and its entry in the report."""
    formats, layers = {}, {}
    for block in run.blocks():
        for name, weight in block.items():
            size = sum(tensor.nbytes for tensor in (weight.tensors | weight.format.constants()).values())
            formats[name] = weight.format
            layers[name] = {
                "error": weight.error,
                "note": weight.note,
                "weights": run.plan.sizes[name],
                "bytes": size,
            }
    return formats, layers
