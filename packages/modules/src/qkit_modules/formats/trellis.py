"""Trellis codes."""

import functools
import itertools
import math
import statistics
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
import torch.nn.functional as F
from qkit_codebooks import (
    Code,
    Codebook,
    MatrixSpec,
    TrellisLayer,
    cpu_product,
    fused_trellis_linear,
    grouped_trellis_linear,
    quantize_matrices,
    quantize_matrix,
    rotated_matrix,
    trellis_linear,
    trellis_rows,
)
from torch import Tensor

from .base import Axis, Cut, Operands, QuantizedWeight, Split, WeightFormat, part_shape
from .grouped import Gate, Rows

# Bits per weight -> (L by effort, V, decode mode), each with a table of 2^9 rows unless it is a byte-sum code. From
# 5 bits on, the points that either gives a pair of weights are too few, so each weight takes a step of its own.
_L = {"fast": 12, "best": 16}
CODES = {bits: (_L, 2 if bits <= 4 else 1, "lattice") for bits in range(1, 9)}
_TABLE_BITS = 9
# A short trellis forgets its past quickly: a first pass of 64 weights costs it under 0.5% in error.
_SHORT_L, _SHORT_SEAM = 12, 64
# A Hessian's small directions are mostly an accident of the calibration text. On held-out text, this much damping did
# 1 to 8% better than the usual 0.01. The other layouts keep that, and so their bytes.
_DAMPING = 0.15
_PER_EXPERT = "weight", "SU", "SV"  # what each expert of a stack has; the table is shared


def _tensors(result: Any) -> dict[str, Tensor]:
    tensors = {"weight": result.trellis, "SU": result.SU, "SV": result.SV}
    return tensors if result.tlut is None else tensors | {"tlut": result.tlut}


def _with_cuts(spec: MatrixSpec, dim: int, parts: int) -> MatrixSpec:
    """The nearest spec whose transforms end where the parts of that side do."""
    if spec.layout == "blocks":
        for block in spec.blocks[dim], 64:
            if spec.shape[dim] % (parts * block) == 0:
                return replace(spec, blocks=(spec.blocks[0], block) if dim else (block, spec.blocks[1]))
        code = spec.code  # only the `lattice` code has kernels for transforms of any other size
        spec = MatrixSpec(Code(code.L, code.K, code.V, "lattice", _TABLE_BITS), *spec.shape)
    return spec if spec.rcp == 2 - dim and spec.tp_rank % parts == 0 else replace(spec, rcp=2 - dim, tp_rank=parts)


@dataclass(frozen=True)
class TrellisFormat(WeightFormat):
    """Tensors: `weight` (QTIP's `trellis`), `SU`, `SV` and, unless the code is computed, `tlut`."""

    spec: MatrixSpec
    name = "trellis"
    stacks, widths, codes = True, tuple(CODES), ("bytesum", "lattice")

    @property
    def shape(self) -> tuple[int, int]:
        return self.spec.shape

    @classmethod
    def plan(cls, shape: tuple[int, int], bits: float, effort: str, code: str = "lattice") -> Self:
        """`code` may also be "bytesum", which has faster kernels and can be cut anywhere between blocks."""
        if code not in TrellisFormat.codes:
            raise ValueError(f"code must be one of {', '.join(TrellisFormat.codes)}, got {code!r}")
        if bits not in CODES:
            raise ValueError(f"bits must be a whole number from 1 to 8, got {bits:g}")
        lengths, V, mode = CODES[int(bits)]
        if effort not in lengths:
            raise ValueError(f"effort must be one of {', '.join(lengths)}, got {effort!r}")
        if code == "bytesum":
            return cls(MatrixSpec(Code(lengths[effort], int(bits), V, code, 0), *shape, "blocks"))
        return cls(MatrixSpec(Code(lengths[effort], int(bits), V, mode, _TABLE_BITS), *shape))

    @classmethod
    def plan_table(cls, shape: tuple[int, int], bits: float, effort: str) -> Self:
        """For embeddings: the "bytesum" code with no transform over its rows, so that each can be read alone."""
        return cls(replace(cls.plan(shape, bits, effort, "bytesum").spec, blocks=(1, 0)))

    @property
    def looks_up(self) -> bool:
        return not self.spec.mixes_rows

    @property
    def weighs_outputs(self) -> bool:
        return self.spec.layout == "blocks" and self.spec.mixes_rows

    def words(self, tensors: Mapping[str, Tensor]) -> Tensor:
        """`weight` in the shape that qkit-codebooks takes. A table's has those words, and zeros up to a whole row."""
        if self.spec.mixes_rows:
            return tensors["weight"]
        return tensors["weight"].reshape(-1)[: math.prod(shape := self.spec.trellis_shape)].view(shape)

    def rows(self, ids: Tensor, tensors: Mapping[str, Tensor]) -> Tensor:
        return trellis_rows(ids, self.words(tensors), tensors["SU"], tensors["SV"], self.spec)

    def quantize(self, weight: Tensor, hessian: Tensor | None, seed: int = 0) -> QuantizedWeight:
        return self.quantize_weighted(None, weight, hessian, seed)

    def quantize_weighted(
        self, sensitivity: Tensor | None, weight: Tensor, hessian: Tensor | None, seed: int = 0
    ) -> QuantizedWeight:
        result = quantize_matrix(weight, hessian, sensitivity=sensitivity, **self._search(seed))
        tensors = _tensors(result)
        if self.looks_up:
            words = result.trellis.flatten()
            tensors["weight"] = F.pad(words, (0, -len(words) % len(weight))).view(len(weight), -1)
        return QuantizedWeight(type(self)(result.spec), tensors, result.proxy_error, result.note)

    def quantize_stack(self, weights: Tensor, hessians: Sequence[Tensor | None], seed: int = 0) -> QuantizedWeight:
        return self.quantize_stack_weighted(None, weights, hessians, seed)

    def quantize_stack_weighted(
        self, sensitivities: Any, weights: Tensor, hessians: Sequence[Tensor | None], seed: int = 0
    ) -> QuantizedWeight:
        results = quantize_matrices(weights, hessians, sensitivities=sensitivities, **self._search(seed))
        tensors = _tensors(results[0])
        tensors |= {key: torch.stack([_tensors(each)[key] for each in results]) for key in _PER_EXPERT}
        notes = Counter(each.note for each in results if each.note)
        note = "; ".join(f"for {count} of the experts {text}" for text, count in notes.items())
        error = statistics.fmean(each.proxy_error for each in results)
        return QuantizedWeight(type(self)(results[0].spec), tensors, error, note or None)

    def _search(self, seed: int) -> dict[str, Any]:
        spec, code = self.spec, self.spec.code
        return {
            "codebook": Codebook(
                code.L, code.K, code.V, code.decode_mode, code.tlut_bits, multipliers=code.multipliers, frame=code.frame
            ),
            "seam": _SHORT_SEAM if code.L <= _SHORT_L else None,
            "seed": seed,
            **({"sigma_reg": _DAMPING} if spec.layout == "blocks" else {}),
            **{key: getattr(spec, key) for key in ("layout", "td_x", "td_y", "rcp", "tp_rank", "blocks")},
        }

    def stored_stack(self, experts: int) -> dict[str, Tensor]:
        return {key: t.new_empty(experts, *t.shape) if key in _PER_EXPERT else t for key, t in self.stored().items()}

    def stored(self) -> dict[str, Tensor]:
        spec = self.spec
        shape, rows = spec.trellis_shape, spec.out_features
        tensors = {
            "weight": torch.empty(
                (rows, -(-math.prod(shape) // rows)) if self.looks_up else shape, dtype=torch.int16, device="meta"
            ),
            "SU": torch.empty(spec.in_features, dtype=torch.float32, device="meta"),
            "SV": torch.empty(spec.out_features, dtype=torch.float32, device="meta"),
        }
        if spec.code.has_table:
            tensors["tlut"] = torch.empty(1 << spec.code.tlut_bits, spec.code.V, dtype=torch.float16, device="meta")
        return tensors

    def constants(self) -> dict[str, Tensor]:
        spec, code = self.spec, self.spec.code
        numbers = [code.L, int(code.K), code.V, code.mode_index, code.tlut_bits, *code.multipliers]
        numbers += [int(spec.layout == "kernel"), spec.td_x, spec.td_y]
        numbers += [*itertools.chain(*code.frame), *(spec.blocks if spec.layout == "blocks" else ())]
        settings = {"code": numbers, "rcp": spec.rcp, "tp_rank": spec.tp_rank}
        return {name: torch.tensor(value, dtype=torch.int64, device="cpu") for name, value in settings.items()}

    def matmul(self, x: Tensor, tensors: Mapping[str, Tensor], bias: Tensor | None) -> Tensor:
        return trellis_linear(
            x, self.words(tensors), tensors.get("tlut"), tensors["SU"], tensors["SV"], bias, self.spec
        )

    def fused(self, layers: Sequence[Operands]) -> Callable[..., tuple[Tensor, Tensor]] | None:
        parts = [
            TrellisLayer(format.words(tensors), tensors.get("tlut"), tensors["SU"], tensors["SV"], bias, format.spec)
            for format, tensors, bias in layers
            if isinstance(format, TrellisFormat)
        ]
        return functools.partial(fused_trellis_linear, layers=parts) if len(parts) == len(layers) else None

    def cpu_product(self, tensors: Mapping[str, Tensor], bias: Tensor | None) -> Any:
        return cpu_product(TrellisLayer(self.words(tensors), None, tensors["SU"], tensors["SV"], bias, self.spec))

    def _experts(self, x: Tensor, tensors: Mapping[str, Tensor], bias: Tensor | None, rows: Rows, gate: Any) -> Tensor:
        table = tensors["tlut"].detach() if "tlut" in tensors else None  # a shared table does not train
        packed = tensors["weight"], table, tensors["SU"], tensors["SV"]
        return grouped_trellis_linear(
            x, *packed, bias, rows.counts, self.spec, gather=rows.gather, top_k=rows.top_k, gate=gate
        )

    def grouped_matmul(self, x: Tensor, tensors: Mapping[str, Tensor], bias: Tensor | None, rows: Rows) -> Tensor:
        return self._experts(x, tensors, bias, rows, None)

    def after_gate(
        self, tensors: Mapping[str, Tensor], bias: Tensor | None, rows: Rows, gate: Gate
    ) -> Callable[[Tensor], Tensor] | None:
        if type(gate) is not Gate or not self.spec.is_tuned_bytesum:
            return None
        return lambda x: self._experts(x, tensors, bias, rows, (gate.kind, *gate._activation[2:]))

    def dequantize(self, tensors: Mapping[str, Tensor]) -> Tensor:
        if tensors["SU"].dim() == 2:
            each = zip(*(tensors[key] for key in _PER_EXPERT), strict=True)
            return torch.stack(
                [self.dequantize({**tensors, **dict(zip(_PER_EXPERT, parts, strict=True))}) for parts in each]
            )
        rotated = rotated_matrix(self.words(tensors), tensors.get("tlut"), self.spec)
        return (tensors["SV"][:, None] * rotated * tensors["SU"]).float()

    def split(self, axis: Axis, parts: int) -> Split:
        """A transform mixes all its features, so a side can be cut only between its blocks, or its shards."""
        if self.looks_up:
            raise ValueError("a table of embeddings cannot be split: leave it whole on every rank")
        spec = self.spec
        out_features, in_features = part_shape(self.shape, axis, parts, (spec.td_x, spec.td_y))
        if axis == "experts":
            return Split(self, self, dict.fromkeys(_PER_EXPERT, Cut(0)))
        dim, scales = (0, "SV") if axis == "outputs" else (1, "SU")
        if parts > 1:
            spec = _with_cuts(spec, dim, parts)
        shards = spec.tp_rank if spec.layout == "blocks" else spec.tp_rank // parts
        part = replace(spec, out_features=out_features, in_features=in_features, tp_rank=shards)
        rows = part.padded_shape[0] // spec.group[0] * (1 if dim else parts)  # groups are in row-major order
        cuts = {"weight": Cut(dim, (rows, -1)), scales: Cut(0)}

        def regrouped(tensors: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
            """For a cut through the kernel layout's 2 x 2 groups: each part is padded with a last tile of zeros."""
            groups = tensors["weight"].view(torch.uint8).view(spec.padded_shape[0] // 32, -1, 32, 2, 2, spec.code.K)
            axes = (1, 3) if dim else (0, 4)  # the group along this side, and the tile within it
            tiles = groups.movedim(axes, (0, 1)).flatten(0, 1)[: spec.shape[dim] // 16].unflatten(0, (parts, -1))
            padded = torch.cat([tiles, torch.zeros_like(tiles[:, :1])], 1).flatten(0, 1).unflatten(0, (-1, 2))
            return {**tensors, "weight": padded.movedim((0, 1), axes).flatten().view(torch.int16)}

        between_groups = parts == 1 or part.shape[dim] == part.padded_shape[dim]
        return Split(type(self)(spec), type(self)(part), cuts, dict if between_groups else regrouped)

    def to_dict(self) -> dict[str, Any]:
        return self.spec.to_dict()

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Self:
        return cls(MatrixSpec.from_dict(data))
