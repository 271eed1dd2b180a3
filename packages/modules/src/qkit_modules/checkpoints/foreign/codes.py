"""The interface to containers that are decoded, not run, and the arithmetic that they share."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

DECODERS: dict[str, "LayerDecoder"] = {}  # by their `quant_method`
Tensors = Mapping[str, Tensor]
_E2M1 = 0, 0.5, 1, 1.5, 2, 3, 4, 6


class Coded(NamedTuple):
    """One dense tensor: the stored keys that it replaces, its shape, and what makes it, in float32, from the files."""

    keys: Sequence[str]
    shape: Sequence[int]
    decode: Callable[[Tensors], Tensor]


class LayerDecoder:
    """Reads one `quant_method`. A subclass that names its `method` is registered."""

    method: ClassVar[str]

    def __init_subclass__(cls) -> None:
        DECODERS[cls.method] = cls()

    def layers(self, settings: Mapping[str, Any], shapes: Tensors, files: Tensors) -> dict[str, Coded]:
        """By the key that each would have if it were dense. `shapes` are the files' tensors on the meta device."""
        raise NotImplementedError


def require(settings: Mapping[str, Any], key: str, *allowed: Any) -> Any:
    """The setting, which by default is the first that is allowed."""
    value = allowed[0] if settings.get(key) is None else settings[key]
    if (value := value.lower() if isinstance(value, str) else value) not in allowed:
        raise ValueError(f"{key} must be {' or '.join(map(repr, allowed))}, got {settings[key]!r}")
    return value


def expect(shapes: Tensors, key: str, dtype: torch.dtype | None, *shape: int | None) -> tuple[int, ...]:
    """Its shape. A size of None may be any, and so may a dtype of None among the floats."""
    if key not in shapes:
        raise ValueError(f"{key} is missing")
    found = shapes[key]
    fits = found.dim() == len(shape) and all(
        size in (None, own) and own for size, own in zip(shape, found.shape, strict=True)
    )
    if not fits or not (found.dtype == dtype if dtype else found.is_floating_point()):
        wanted = f"{dtype or 'a float tensor'} [{', '.join('any' if size is None else str(size) for size in shape)}]"
        raise ValueError(f"{key} must be {wanted}, got {found.dtype} {list(found.shape)}")
    return tuple(found.shape)


def owners(shapes: Tensors, leaf: str) -> list[str]:
    """The prefixes, with their dot, of the keys that end in this name."""
    return [key.removesuffix(leaf) for key in shapes if key.rpartition(".")[2] == leaf]


def fields(words: Tensor, bits: int, count: int) -> Tensor:
    """The first `count` unsigned numbers in each row of int32 words, whose lowest bits come first."""
    starts = torch.arange(count, device=words.device) * bits
    octets = words.contiguous().view(torch.uint8)
    low, high = (octets[..., (starts // 8 + i).clamp(max=octets.shape[-1] - 1)].to(torch.int16) for i in range(2))
    return (low | high << 8) >> (starts % 8).to(torch.int16) & (1 << bits) - 1


def spread(scales: Tensor, block: Sequence[int], shape: Sequence[int]) -> Tensor:
    """A scale for each weight, from one for each block of the last two sizes. The last blocks may be short."""
    rows, columns = (
        torch.arange(size, device=scales.device) // step for size, step in zip(shape[-2:], block, strict=True)
    )
    return scales.float()[..., columns][..., rows, :]


def blocks_in(shape: Sequence[int], block: Sequence[int]) -> list[int]:
    if len(block) != 2 or not all(type(size) is int and size > 0 for size in block):
        raise ValueError(f"a block of weights must have two positive sizes, got {block}")
    return [*shape[:-2], *(-(-size // step) for size, step in zip(shape[-2:], block, strict=True))]


def from_fp4(pairs: Tensor) -> Tensor:
    """E2M1 numbers, two to a byte, with the first in its low half."""
    values, pairs = torch.tensor([*_E2M1, *(-each for each in _E2M1)], device=pairs.device), pairs.view(torch.uint8)
    return values[torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2).int()]


def groups_of(files: Tensors, key: str, inputs: int, size: int, groups: int) -> Tensor:
    """Each input's group: as stored under that key, or else in order."""
    found = files[key].long() if key in files else torch.arange(inputs) // size
    if found.shape != (inputs,) or found.min() < 0 or found.max() >= groups:
        raise ValueError(f"{key} must give each of {inputs} inputs a group from 0 to {groups - 1}")
    return found
