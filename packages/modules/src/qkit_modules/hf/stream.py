"""Runs a model that holds only one decoder block's weights at a time."""

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import Tensor, nn

from .. import _compat
from .opened import Opened


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    room, limit = psutil.virtual_memory().available, Path("/sys/fs/cgroup/memory.max")  # a container's
    return min(room, int(text)) if limit.is_file() and (text := limit.read_text().strip()).isdigit() else room


def fits(size: int, device: torch.device) -> bool:
    """Whether weights of this many bytes leave the device room to work."""
    return size < 0.7 * free_bytes(device)


def _listed(module: nn.Module) -> Iterator[nn.Module]:
    """The members of the outermost lists of modules."""
    for child in module.children():
        yield from child.children() if isinstance(child, nn.ModuleList) else _listed(child)


class Stream:
    """A block is read from disk when it is about to run, and the one before it is let go.

    An absent weight is a NaN that takes no memory, so that a model that reads it from elsewhere shows it.

    Attributes:
        hold: Let no block go, until `release`.
        size: The bytes that the whole model would take.
    """

    def __init__(self, opened: Opened, device: torch.device) -> None:
        self.opened, self.device, self.hold = opened, device, False
        self.model: Any = opened.model.eval()
        self.loaded: list[nn.Module] = []
        names = {module: name for name, module in self.model.named_modules()}
        self.tensors: dict[str, Tensor] = self.model.state_dict(keep_vars=True)
        self.size = sum(tensor.nbytes for tensor in {id(t): t for t in self.tensors.values()}.values())
        self.names = {block: [*block.state_dict(prefix=f"{names[block]}.")] for block in _listed(self.model)}
        self.blocks = {module: block for block in self.names for module in block.modules()}
        for name, tensor in self.tensors.items():
            if tensor.is_meta:
                absent = self._absent(tensor, opened.dtypes[name])
                absent = nn.Parameter(absent, False) if isinstance(tensor, nn.Parameter) else absent
                torch.utils.swap_tensors(tensor, absent)
        for buffer in self.model.buffers():
            buffer.data = buffer.to(device)
        inside = {name for names in self.names.values() for name in names}
        self._read([name for name in self.tensors if name not in inside])
        for block in self.names:
            block.register_forward_pre_hook(lambda block, _: self.load(block), prepend=True)

    def _absent(self, like: Tensor, dtype: torch.dtype) -> Tensor:
        return torch.full((), math.nan if dtype.is_floating_point else 0, dtype=dtype, device=self.device).expand(
            like.shape
        )

    def _read(self, names: list[str]) -> None:
        for name, tensor in self.opened.read(names, self.device):
            self.tensors[name].data = tensor

    def load(self, module: nn.Module) -> None:
        """The block that it is, or lies in."""
        if (block := self.blocks.get(module)) is not None and block not in self.loaded:
            with _compat.part(_compat.WITHOUT_FUNCTION_MODES)():  # or a trial run would blame the model for this
                if not self.hold:
                    self.release()
                self._read(self.names[block])
            self.loaded.append(block)

    @contextlib.contextmanager
    def whole(self) -> Iterator[None]:
        """Holds every block."""
        self.hold = True
        for block in self.names:
            self.load(block)
        yield
        self.release()

    def release(self) -> None:
        self.hold = False
        while self.loaded:
            for name in self.names[self.loaded.pop()]:
                self.tensors[name].data = self._absent(self.tensors[name], self.tensors[name].dtype)
