"""A model with no weights yet, beside the stored tensors that fit it."""

import collections
import re
from collections.abc import Container, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .. import _compat
from ..layers import PackedModule, mismatch
from .stored import Stored, tied_names
from .tensor_files import LazyTensors


class Opened:
    """A model whose parameters are on the meta device, and the stored tensors that fit them, checked but not read.

    Attributes:
        sources: For each name in the state dict, that of the stored tensor, which differs if it is tied to another.
        reserved: For some packed tensors, a value that stands for NaN.
        dtypes: For each name, the dtype in which the model runs it.
    """

    def __init__(self, model: Any, stored: Stored, strict: bool, ties: Mapping[str, str] | None = None) -> None:
        """If `strict`, the files may hold nothing that the model has no use for. `ties` are those yet to be made."""
        self.model, self.stored, self.sources = model, stored, dict[str, str]()
        spare = "inv_freq$", *_compat.spare_tensors(model)
        new: Container[str] = ()
        if not model.can_generate():  # it may leave out the stored head, and start one of its own
            spare += (r"^[^.]+\.[^.]+$",)
            body = {id(tensor) for tensor in model.base_model.state_dict(keep_vars=True).values()}
            new = {name for name, tensor in model.state_dict(keep_vars=True).items() if id(tensor) not in body}
        if unknown := [key for key in stored.unused if strict and not any(re.search(each, key) for each in spare)]:
            raise ValueError(f"{unknown[0]} is not a tensor of this model")
        expected = model.state_dict(keep_vars=True)
        for names in tied_names(model, ties or {}):
            present = [name for name in names if name in stored.shapes] or names[:1]
            if present[0] in new and present[0] not in stored.shapes:
                continue
            for name in present:
                if problem := mismatch(name, stored.shapes.get(name), expected[name]):
                    raise ValueError(problem)
            self.sources |= dict.fromkeys(names, present[0])
            for name in present[1:]:
                if not torch.equal(*stored.read([name, present[0]]).values()):  # tied in the config only
                    owner, _, key = name.rpartition(".")
                    setattr(model.get_submodule(owner), key, nn.Parameter(torch.empty_like(expected[name])))
                    self.sources[name] = name
        self.parameters = {name for name, tensor in expected.items() if isinstance(tensor, nn.Parameter)}
        wide = _compat.float32_patterns(model, model.dtype)
        self.dtypes = {
            name: torch.float32
            if tensor.is_floating_point() and any(re.search(pattern, name) for pattern in wide)
            else tensor.dtype
            for name, tensor in expected.items()
        }
        self.packed: set[str] = set()
        modules = {name: module for name, module in model.named_modules() if isinstance(module, PackedModule)}
        for owner, module in modules.items():
            self.packed |= {f"{owner}.{name}" for part in module.parts.values() for name in part.attributes.values()}
        self.reserved = {
            f"{owner}.{attributes[key]}": value
            for owner, module in modules.items()
            for format, attributes in module.parts.values()
            for key, value in format.reserved.items()
        }
        self.dtypes |= {name: stored.shapes[name].dtype for name in self.packed & self.parameters}
        for owner, module in modules.items():
            constants = stored.read(f"{owner}.{name}" for name in module.constants())
            for problem in module.wrong_constants(constants, f"{owner}."):
                raise ValueError(problem)

    def check(self, name: str, tensor: Tensor) -> None:
        if tensor.is_floating_point() and tensor.numel():
            ends = torch.stack(tensor.aminmax() if tensor.itemsize > 1 else tensor.float().aminmax())
            is_weight = name in self.parameters or name in self.packed  # a buffer may be a mask of infinities
            if ends.isnan().any() or (is_weight and ends.isinf().any()):
                raise ValueError(f"weights must be finite, but {name} holds NaN or infinity")
        elif name in self.reserved and (tensor == self.reserved[name]).any():
            raise ValueError(f"weights must be finite, but {name} holds {self.reserved[name]}, which stands for NaN")

    def read(self, names: Iterable[str], device: torch.device) -> Iterator[tuple[str, Tensor]]:
        """The stored tensors, checked, in memory of their own. A tied one comes once."""
        is_mapped = not isinstance(self.stored.tensors, LazyTensors)
        for batch in self.stored.batches(dict.fromkeys(self.sources[name] for name in names)):
            for name in list(batch):
                tensor = batch.pop(name).to(device, self.dtypes[name], copy=is_mapped).contiguous()
                self.check(name, tensor)
                yield name, tensor

    def part(self, owner: str, part: str) -> dict[str, Tensor]:
        """The format's tensors for that part of a packed module."""
        names = {key: f"{owner}.{held}" for key, held in self.model.get_submodule(owner).parts[part].attributes.items()}
        found = dict(self.read(names.values(), torch.device("cpu")))
        return {key: found[name] for key, name in names.items()}

    def check_all(self) -> None:
        """Reads every tensor, and keeps none."""
        collections.deque(self.read(self.sources, torch.device("cpu")), maxlen=0)
