"""Which experts each token uses, one bit each."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ._checks import check_n_rows, check_tensor
from ._runtime.checks import check_int
from .reference import real_rows

WORDS = (torch.uint32, torch.int32)


@dataclass
class Storage:
    data: Tensor


class Bitmatrix:
    """Bit e % 32 of word e // 32 in a row is set if that token uses expert e.

    Args:
        storage: The words [T, ceil(E / 32)], uint32 or int32, of any strides; or an object that has them as `.data`.
        shape: [real rows, columns]. The first may be a one-element tensor on the device.
        shape_max: [T, columns]. An entry of None is filled in.
        scratchpad: Kept for callers of triton_kernels, which needed one; `sum` does not.
    """

    def __init__(
        self,
        storage: Tensor | Storage,
        shape: Sequence[Any],
        shape_max: Sequence[int | None] | None = None,
        scratchpad: Tensor | None = None,
    ) -> None:
        words: Any = storage if isinstance(storage, Tensor) else getattr(storage, "data", storage)
        check_tensor("storage", words, 2, WORDS)
        if len(shape) != 2 or (shape_max is not None and len(shape_max) != 2):
            raise ValueError(f"shape and shape_max must have two entries each, got {shape} and {shape_max}")
        check_n_rows(shape[0], words)
        self.storage, self.scratchpad = Storage(words), scratchpad
        self.shape = [shape[0], check_int("shape[1]", shape[1], 0, 32 * words.shape[1])]
        filled = zip(shape_max or (None, None), (words.shape[0], self.shape[1]), strict=True)
        self.shape_max = [default if given is None else given for given, default in filled]

    def sum(self, partials_block_size: int) -> tuple[Tensor, Tensor]:
        """The int32 counts of each column over the real rows, and within each run of that many rows [runs, columns]."""
        size, words = check_int("partials_block_size", partials_block_size, 1), self.storage.data.view(torch.int32)
        words = words * real_rows(words.shape[0], *check_n_rows(self.shape[0], words), words.device)
        runs = F.pad(words, (0, 0, 0, -words.shape[0] % size)).unflatten(0, (-1, size))
        bits = runs[..., None] >> torch.arange(32, dtype=torch.int32, device=words.device) & 1
        partials = bits.sum(1, dtype=torch.int32).flatten(1)[:, : self.shape[1]]
        return partials.sum(0, dtype=torch.int32), partials


def check_bitmatrix(bitmatrix: Any, rows: Tensor) -> Tensor:
    """Its words as int32, if they fit `rows`. Any object with a Bitmatrix's `storage` and `shape` will do."""
    if not hasattr(getattr(bitmatrix, "storage", None), "data"):
        raise TypeError(f"bitmatrix must be a Bitmatrix, got {type(bitmatrix).__name__}")
    return check_words("bitmatrix", bitmatrix.storage.data, rows)


def check_words(name: str, words: Tensor, rows: Tensor) -> Tensor:
    check_tensor(name, words, 2, WORDS, rows)
    if words.shape[0] < rows.shape[0]:
        raise ValueError(f"{name} must have a row for each of the {rows.shape[0]} tokens, got {words.shape[0]}")
    return words.view(torch.int32)[: rows.shape[0]]
