"""EXL3's codes, on the trellis kernels."""

import functools
import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from qkit_codebooks import MatrixSpec, exl3_spec
from torch import Tensor

from .base import EFFORTS, Axis, Cut, QuantizedWeight, Split, WeightFormat, part_shape
from .grouped import Rows
from .trellis import TrellisFormat

BLOCK = 128  # features in each transform


class Exl3Format(TrellisFormat):
    """A trellis layer that EXL3's files can hold. New ones are in its `mul1` codebook."""

    name = "exl3"

    @classmethod
    def plan(cls, shape: tuple[int, int], bits: float, effort: str, code: str = "mul1") -> Self:
        if effort not in EFFORTS:
            raise ValueError(f"effort must be one of {', '.join(EFFORTS)}, got {effort!r}")
        return cls(exl3_spec(code, bits, *shape))

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Any:
        if "sides" in data:
            return Exl3Pieces(tuple(map(cls.from_dict, data["formats"])), tuple(map(tuple, data["sides"])))
        return cls(MatrixSpec.from_dict(data))

    def resized(self, shape: tuple[int, int]) -> Self:
        return type(self)(exl3_spec(self.spec.code.decode_mode, self.spec.code.K, *shape))

    def for_gates_and_ups(self, experts: int) -> WeightFormat:
        """EXL3 stores them apart, so no transform may take in both."""
        if self.shape[0] % (2 * BLOCK) == 0:
            return self
        return Exl3Pieces((self.resized((self.shape[0] // 2, self.shape[1])),), ((0,) * experts,) * 2)

    def split(self, axis: Axis, parts: int) -> Split:
        part_shape(self.shape, axis, parts, (BLOCK, BLOCK))
        return super().split(axis, parts)


class Piece(NamedTuple):
    """The experts that have one format on one side."""

    side: int
    kind: int
    experts: list[int]

    def own(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {key: tensors[self.named(key)] for key in ("weight", "SU", "SV")}

    def named(self, key: str) -> str:
        return f"{self.side}_{self.kind}_{key}"


@dataclass(frozen=True)
class Exl3Pieces(WeightFormat):
    """A stack of experts whose gates and ups have transforms of their own, or whose matrices differ in width.

    Its tensors are each piece's, and `weight`, which repeats `sides` as [experts, sides].

    Attributes:
        sides: For the gates and for the ups, or for the whole matrices, each expert's place in `formats`.
    """

    formats: tuple[Exl3Format, ...]
    sides: tuple[tuple[int, ...], ...]
    stacks = True

    def __post_init__(self) -> None:
        kinds, shapes = {kind for side in self.sides for kind in side}, {each.shape for each in self.formats}
        if kinds != set(range(len(self.formats))) or len(shapes) != 1 or len(set(map(len, self.sides))) != 1:
            raise ValueError(f"sides must give each expert one of {len(self.formats)} formats of one shape")

    @classmethod
    def stacked(cls, matrices: Sequence[QuantizedWeight], experts: int) -> QuantizedWeight:
        """From each expert's matrix, or from its gate and then its up."""
        formats: list[Any] = list(dict.fromkeys(each.format for each in matrices))
        count = len(matrices) // experts
        whole = cls(
            tuple(formats), tuple(tuple(formats.index(m.format) for m in matrices[i::count]) for i in range(count))
        )
        stacks = [
            {
                key: torch.stack([matrices[i * count + piece.side].tensors[key] for i in piece.experts])
                for key in matrices[0].tensors
            }
            for piece in whole.pieces
        ]
        return QuantizedWeight(formats[0], stacks[0], math.nan) if len(stacks) == 1 else whole._of(stacks, math.nan)

    def _of(self, stacks: Sequence[Mapping[str, Tensor]], error: float) -> QuantizedWeight:
        tensors = {p.named(key): t for p, stack in zip(self.pieces, stacks, strict=True) for key, t in stack.items()}
        sides = torch.tensor(self.sides, dtype=torch.int8, device=stacks[0]["weight"].device).T.contiguous()
        return QuantizedWeight(self, {"weight": sides} | tensors, error)

    @functools.cached_property
    def pieces(self) -> list[Piece]:
        return [
            Piece(side, kind, [i for i, own in enumerate(kinds) if own == kind])
            for side, kinds in enumerate(self.sides)
            for kind in sorted(set(kinds))
        ]

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.sides) * self.formats[0].shape[0], self.formats[0].shape[1]

    @property
    def weighs_outputs(self) -> bool:
        return True

    def to_dict(self) -> dict[str, Any]:
        return {"formats": [each.to_dict() for each in self.formats], "sides": [*map(list, self.sides)]}

    def stored_stack(self, experts: int) -> dict[str, Tensor]:
        if experts != len(self.sides[0]):
            raise ValueError(f"sides must list {experts} experts, got {len(self.sides[0])}")
        return self.stored()

    def stored(self) -> dict[str, Tensor]:
        return self._of([self.formats[piece.kind].stored_stack(len(piece.experts)) for piece in self.pieces], 0).tensors

    def quantize(self, weight: Tensor, hessian: Tensor | None, seed: int = 0) -> QuantizedWeight:
        raise ValueError("weight must be a stack of experts, which quantize_stack takes")

    def matmul(self, x: Tensor, tensors: Mapping[str, Tensor], bias: Tensor | None) -> Tensor:
        raise ValueError("this is a stack of experts, which grouped_matmul multiplies by")

    def _part(self, whole: Tensor, piece: Piece) -> Tensor:
        return whole.chunk(len(self.sides), 1)[piece.side][piece.experts]

    def quantize_stack(self, weights: Tensor, hessians: Sequence[Tensor | None], seed: int = 0) -> QuantizedWeight:
        return self.quantize_stack_weighted(None, weights, hessians, seed)

    def quantize_stack_weighted(
        self, sensitivities: Any, weights: Tensor, hessians: Sequence[Tensor | None], seed: int = 0
    ) -> QuantizedWeight:
        results = []
        for piece in self.pieces:
            costs, own = None if sensitivities is None else self._part(sensitivities, piece), self.formats[piece.kind]
            statistic = [hessians[i] for i in piece.experts]
            results.append(own.quantize_stack_weighted(costs, self._part(weights, piece), statistic, seed))
        return self._of([each.tensors for each in results], statistics.fmean(each.error for each in results))

    def matrices(self, tensors: Mapping[str, Tensor]) -> Iterator[tuple[int, int, Exl3Format, dict[str, Tensor]]]:
        """Each expert's number, a side, and the format and the tensors of that matrix."""
        for piece in self.pieces:
            for i, expert in enumerate(piece.experts):
                yield expert, piece.side, self.formats[piece.kind], {key: t[i] for key, t in piece.own(tensors).items()}

    def dequantize(self, tensors: Mapping[str, Tensor]) -> Tensor:
        dense = tensors["weight"].new_empty(*tensors["weight"].shape, *self.formats[0].shape, dtype=torch.float32)
        for expert, side, format, own in self.matrices(tensors):
            dense[expert, side] = format.dequantize(own)
        return dense.flatten(1, 2)

    def _product(
        self, piece: Piece, x: Tensor, tensors: Mapping[str, Tensor], bias: Tensor | None, rows: Rows
    ) -> Tensor:
        """The other experts' rows give zeros."""
        format, is_own = self.formats[piece.kind], tensors["weight"][:, piece.side] == piece.kind
        bias = None if bias is None else bias.chunk(len(self.sides), 1)[piece.side].contiguous()
        if len(piece.experts) == len(is_own):
            return format.grouped_matmul(x, piece.own(tensors), bias, rows)
        # Its own experts and their rows move to the front, with no wait for the device.
        places = torch.arange(len(x if rows.gather is None else rows.gather), device=x.device)
        owners = torch.searchsorted(rows.counts.cumsum(0), places, right=True)
        order, experts = ((~each).byte().argsort(stable=True) for each in (F.pad(is_own, (0, 1))[owners], is_own))
        experts, gather = experts[: len(piece.experts)], order.int() if rows.gather is None else rows.gather[order]
        own = Rows(rows.counts[experts], gather, 1 if rows.gather is None else rows.top_k)
        y = format.grouped_matmul(x, piece.own(tensors), None if bias is None else bias[experts], own)
        return torch.empty_like(y).index_copy(0, order, y)

    def grouped_matmul(self, x: Tensor, tensors: Mapping[str, Tensor], bias: Tensor | None, rows: Rows) -> Tensor:
        sides: dict[int, Tensor] = {}
        for piece in self.pieces:
            y = self._product(piece, x, tensors, bias, rows)
            sides[piece.side] = sides[piece.side] + y if piece.side in sides else y
        return torch.cat(list(sides.values()), 1)

    def split(self, axis: Axis, parts: int) -> Split:
        if axis != "experts" or len(self.pieces) != len(self.sides):
            raise ValueError("EXL3's experts can be split only by expert, and only if they all have the same widths")
        part = type(self)(self.formats, tuple(side[: len(side) // parts] for side in self.sides))
        return Split(self, part, dict.fromkeys(self.stored(), Cut(0)))


Exl3Pieces.name = Exl3Format.name  # which reads its settings
