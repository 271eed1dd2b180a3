"""What one of an engine's ranks computes of a packed layer, in a form that its compiler can take."""

import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..._runtime.warning import warn_slow
from ...decoding.projection import Projection
from ...formats import Axis, QuantizedWeight
from ...layers import Experts, QuantizedLinear

_SEALED: weakref.WeakValueDictionary[int, "Sealed"] = weakref.WeakValueDictionary()


@torch.library.custom_op("qkit_modules::sealed", mutates_args=())
def _sealed(handle: Tensor, inputs: Sequence[Tensor], width: int) -> Tensor:
    return _SEALED[handle.data_ptr()].function(*inputs).to(handle.dtype).contiguous()


@_sealed.register_fake
def _(handle: Tensor, inputs: Sequence[Tensor], width: int) -> Tensor:
    return handle.new_empty(inputs[0].shape[0], width)


class Sealed(nn.Module):
    """A function of rows as one operator. vLLM drops a graph's guards, so no choice by row count may be traced.

    The operator finds the function by the address of a tensor. A name or a number would be a constant of the graph,
    and then every block would be compiled anew.
    """

    handle: Tensor

    def __init__(self, function: Callable[..., Tensor], width: int, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__()
        self.function, self.width = function, width
        self.register_buffer("handle", torch.zeros(1, dtype=dtype, device=device), persistent=False)
        _SEALED[self.handle.data_ptr()] = self

    def forward(self, *inputs: Tensor) -> Tensor:
        return _sealed(self.handle, inputs, self.width)


def _part(weight: QuantizedWeight, axis: Axis, rank: int, ranks: int, *experts: int) -> QuantizedWeight | None:
    """None if it cannot be cut so."""
    if ranks == 1:
        return weight
    try:
        split = weight.format.split(axis, ranks)
    except ValueError:
        return None
    if split.whole != weight.format:
        return None
    stored, own = split.part.stored_stack(*experts) if experts else split.part.stored(), {}
    for key, tensor in split.prepared(weight.tensors).items():
        if cut := split.cuts.get(key):
            tensor = tensor.reshape(cut.shape or tensor.shape).chunk(ranks, cut.dim)[rank].reshape(stored[key].shape)
        own[key] = tensor.clone(memory_format=torch.contiguous_format)
    return QuantizedWeight(split.part, own, weight.error)


def _keep_whole(what: str, ranks: int) -> None:
    warn_slow(f"{what} cannot be cut between {ranks} ranks, so each of them keeps it whole")


class Share(NamedTuple):
    """A matrix, and the ranges of its outputs and inputs that a rank works on. Outputs past its end are zero."""

    weight: QuantizedWeight
    outputs: Sequence[range]
    inputs: range

    def cut(self) -> "Share":
        """With no more weights than it uses, if the format allows that."""
        (rows, columns), (first, *others) = self.weight.format.shape, self.outputs
        axis: Axis = "inputs" if len(self.inputs) < columns else "outputs"
        own, size = (self.inputs, columns) if axis == "inputs" else (first, rows)
        if others or size % len(own) or own.start % len(own):
            return self
        part = _part(self.weight, axis, own.start // len(own), size // len(own))
        return self if part is None else Share(part, [range(part.format.shape[0])], range(part.format.shape[1]))

    @property
    def is_all(self) -> bool:
        rows, columns = self.weight.format.shape
        return sum(map(len, self.outputs)) == self.outputs[-1].stop == rows and len(self.inputs) == columns


def _layer(weight: QuantizedWeight, device: torch.device) -> QuantizedLinear:
    return QuantizedLinear(weight.format, weight.to(device).tensors).requires_grad_(False)


def _selecting(share: Share, device: torch.device) -> Callable[[Tensor], Tensor]:
    layer, (_, outputs, inputs) = _layer(share.weight, device), share
    rows, columns = layer.format.shape

    def product(x: Tensor) -> Tensor:
        y = layer(x if len(inputs) == columns else F.pad(x, (inputs.start, columns - inputs.stop)))
        y = y if outputs[-1].stop <= rows else F.pad(y, (0, outputs[-1].stop - rows))
        return torch.cat([y[:, each.start : each.stop] for each in outputs], 1)

    return product


def sealed_product(shares: Sequence[Share], dtype: torch.dtype, device: torch.device) -> Sealed:
    """From x [rows, inputs] to the shares' outputs side by side, in one launch where their formats allow."""
    shares = [share.cut() for share in shares]
    width = sum(len(each) for share in shares for each in share.outputs)
    if all(share.is_all for share in shares):
        return Sealed(Projection(*(_layer(share.weight, device) for share in shares)), width, dtype, device)
    for weight, outputs, inputs in shares:
        ranks = round(weight.format.shape[0] * weight.format.shape[1] / sum(map(len, outputs)) / len(inputs))
        if ranks > 1 and not weight.format.looks_up:
            _keep_whole(f"a matrix of shape {list(weight.format.shape)} in {weight.format.name}", ranks)
    products = [_selecting(share, device) for share in shares]
    return Sealed(lambda x: torch.cat([product(x) for product in products], 1), width, dtype, device)


def sealed_lookup(table: QuantizedWeight, first: int, dtype: torch.dtype, device: torch.device) -> Sealed:
    """From ids [rows], which count from `first`. Every rank has the whole table."""
    format, tensors, last = table.format, table.to(device).tensors, table.format.shape[0] - 1
    return Sealed(lambda ids: format.rows((ids + first).clamp(0, last), tensors), format.shape[1], dtype, device)


def sealed_experts(
    like: Experts,
    stacks: Sequence[QuantizedWeight],
    biases: Sequence[Tensor | None],
    place: tuple[int, int],
    dtype: torch.dtype,
    device: torch.device,
) -> Sealed:
    """From x, ids and weights to the sum over one rank's run of the experts. `place` is that rank, and their number."""
    (rank, ranks), count = place, like.num_experts
    first, stop = rank * count // ranks, (rank + 1) * count // ranks
    parts = [part for each in stacks if not count % ranks and (part := _part(each, "experts", *place, count // ranks))]
    if is_cut := len(parts) == len(stacks):
        stacks, biases = parts, [bias if bias is None else bias[first:stop] for bias in biases]
    else:
        _keep_whole(f"a stack of {count} experts in {stacks[0].format.name}", ranks)
    up, down = (stack.to(device) for stack in stacks)
    own = Experts(up, down, like.activation, *(b if b is None else b.to(device, dtype) for b in biases))
    own.requires_grad_(False)

    def mixture(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        if ranks > 1:
            ids = (ids - first * is_cut).where((ids >= first) & (ids < stop), -1)
        return own(x, ids, weights)

    return Sealed(mixture, own.hidden_size, dtype, device)
