"""Gathers a finished run's layers for its checkpoint."""

import itertools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from ..formats import WeightFormat
from ..hf.opened import Opened
from ..hf.swap import state_of
from ..hf.tensor_files import write_weights
from .passes.state import Run


def write_tensors(folder: Path, opened: Opened, run: Run) -> None:
    """The packed and the tuned tensors from the work folder, and the others as the source stored them."""

    def new() -> Iterator[Mapping[str, Tensor]]:
        yield from (state_of(run.model, block) for block in run.blocks())
        yield {name: t.to(opened.stored.shapes[opened.sources[name]].dtype) for name, t in run.norms().items()}

    shapes = {name: tensor.to("meta") for batch in new() for name, tensor in batch.items()}
    names: dict[str, str] = {}  # a tied tensor is stored once, under the first name that still has it
    for name, source in opened.sources.items():
        if name not in shapes:
            names.setdefault(source, name)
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
