"""How many bytes a checkpoint's weights will take, before any is quantized."""

import math
from collections.abc import Mapping

from accelerate.utils import convert_file_size_to_int
from torch import Tensor

from ..formats import QuantizedWeight, WeightFormat
from ..hf.opened import Opened
from ..hf.swap import state_of
from ..hf.tensor_files import size_on_disk
from .output import dense_names
from .plan import Plan, empty_tensors

_SPARE = 4  # bytes for each tensor, since its two offsets in a header may have more digits at other widths


def parse_size(text: str) -> int:
    try:
        size = int(text) if text.isdecimal() else convert_file_size_to_int(text.upper().replace(" ", ""))
    except (ValueError, OverflowError):
        size = 0
    if size <= 0:
        raise ValueError(f"size must be a number of bytes such as 800MB, 3.5GB or 4GiB, got {text!r}")
    return size


def _shapes(opened: Opened, plan: Plan, formats: Mapping[str, WeightFormat]) -> dict[str, Tensor]:
    packed = {name: QuantizedWeight(f, empty_tensors(f, plan.sizes[name]), 0) for name, f in formats.items()}
    shapes = state_of(opened.model, packed)
    return shapes | {name: opened.stored.shapes[source] for source, name in dense_names(opened, plan, shapes).items()}


def planned_size(opened: Opened, plan: Plan) -> int:
    """Exact, unless some widths are yet to be chosen. Fractional bits count as if they were met exactly."""
    size = size_on_disk(_shapes(opened, plan, plan.formats))
    return size + sum(math.ceil((choice.mean or 0) % 1 * plan.sizes[name] / 8) for name, choice in plan.choices.items())


def size_range(opened: Opened, plan: Plan) -> tuple[int, int, int]:
    """For a size to fill: the bytes that no choice changes, and the least and the most that the files can take."""
    if fractions := [choice.mean for choice in plan.choices.values() if choice.mean]:
        raise ValueError(f"with a size, a recipe's bits must be whole, got {fractions[0]:g}")
    if not plan.choices:
        raise ValueError("size needs layers whose width it may choose: use the trellis format, and give them no bits")
    widest = {name: each.format(plan.formats[name].shape, max(each.widths)) for name, each in plan.choices.items()}
    shapes, options = _shapes(opened, plan, plan.formats | widest), [plan.bytes_by_width(name) for name in widest]
    most = size_on_disk(shapes) + _SPARE * len(shapes)
    fixed = most - sum(max(each.values()) for each in options)
    return fixed, fixed + sum(min(each.values()) for each in options), most


def room_within(size: int, opened: Opened, plan: Plan) -> int:
    """The bytes that are left for `plan.choices`."""
    fixed, least, _ = size_range(opened, plan)
    if size < least:
        digits = 1 if least >= 10**7 else 3
        smallest = math.ceil(least / 10 ** (6 - digits)) / 10**digits
        raise ValueError(f"size must be at least {smallest:.{digits}f}MB for this model, got {size / 1e6:g}MB")
    return size - fixed
