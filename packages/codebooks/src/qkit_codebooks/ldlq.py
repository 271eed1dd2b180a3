"""Quantizes weight matrices: incoherence processing, a scale search, then BlockLDLQ."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from . import reference
from ._checks import check_finite, check_float, check_int, check_same_device, check_shape, check_tensor
from ._runtime.cards import widest_float
from .balance import balanced
from .codebook import Codebook
from .hessian import feedback_for
from .linear import rotated_matrix
from .reference.packing import from_tiles, store_tiles, to_tiles
from .scale import search_scale
from .search import tail_biting_path
from .spec import MatrixSpec, usual_layout
from .transform import sharded_hadamard
from .two_sided import round_two_sided

# What the matrices of one search batch may hold between them. A CPU is busy with far fewer tiles than a GPU.
_CPU_BATCH_BYTES, _GPU_BATCH_BYTES = 128 << 20, 2 << 30
# A sensitivity comes from gradients, whose heavy tails make it a noisier estimate than the Hessian.
_SENSITIVITY_DAMPING = 0.3
# Rounding holds several float32 copies of a matrix. One with more rows than this, as a vocabulary has, goes in parts.
_MOST_ROWS, _PART_WEIGHTS = 32768, 1 << 24


@dataclass(frozen=True)
class QuantizedMatrix:
    """The result of `quantize_matrix`: the arguments of `trellis_linear`, and how well they fit.

    Attributes:
        proxy_error: tr(E H Eᵀ) / tr(W H Wᵀ) for the error E and the damped Hessian H; with a sensitivity G,
            tr(G E H Eᵀ) / tr(G W H Wᵀ).
        note: What was wrong with the Hessian and what was done about it, or None.
    """

    spec: MatrixSpec
    trellis: Tensor
    tlut: Tensor | None
    SU: Tensor
    SV: Tensor
    proxy_error: float
    note: str | None

    def dequantize(self) -> Tensor:
        """The float32 weight that these tensors stand for."""
        return self.SV[:, None] * rotated_matrix(self.trellis, self.tlut, self.spec) * self.SU


def rotate(weight: Tensor, u: Tensor, v: Tensor, spec: MatrixSpec) -> Tensor:
    """W′ = G_outᵀ diag(v) W diag(u) G_in."""
    half_done = sharded_hadamard((weight * u * v[:, None]).T, spec.out_shards, transpose=True)
    return sharded_hadamard(half_done.T, spec.in_shards, transpose=True)


def _shard_rms(rotated: Tensor, spec: MatrixSpec) -> Tensor:
    """The root mean square of each entry's shard: [1, n] if the inputs alone are sharded, otherwise [m, 1]."""
    m, n = spec.shape
    if spec.layout == "blocks":
        return rotated.reshape(spec.out_shards, -1).square().mean(1).sqrt().repeat_interleave(spec.blocks[0])[:, None]
    parts = rotated.reshape(spec.out_shards, m // spec.out_shards, spec.in_shards, n // spec.in_shards)
    rms = parts.square().mean((1, 3)).sqrt().flatten()
    return (
        rms.repeat_interleave(n // len(rms))[None] if spec.rcp == 1 else rms.repeat_interleave(m // len(rms))[:, None]
    )


def _random_signs(seed: int, spec: MatrixSpec) -> tuple[Tensor, Tensor]:
    generator = torch.Generator().manual_seed(seed)  # drawn on the CPU, so that every device gets the same
    u, v = (2 * torch.randint(2, (size,), generator=generator, device="cpu") - 1 for size in spec.shape[::-1])
    return u, v


def _check_signs(signs: tuple[Tensor, Tensor], shape: torch.Size) -> None:
    for i, (given, size) in enumerate(zip(signs, (shape[-1], shape[-2]), strict=True)):
        check_shape(f"signs[{i}]", check_tensor(f"signs[{i}]", given), (*shape[:-2], size))
        if (wrong := given.abs() != 1).any():
            raise ValueError(f"signs[{i}] must hold only 1 and -1, got {given[wrong][0].item()}")


def _for_blocks(
    weight: Tensor, hessian: Tensor | None, sensitivity: Tensor | None, signs: tuple[Tensor, Tensor], spec: MatrixSpec
) -> tuple[Tensor, Tensor | None, Tensor, tuple[Tensor, Tensor]]:
    """Padded with features whose errors cost nothing, and with a sensitivity, which turns on the scales.

    A short transform spreads an outlier less than a whole one does, and the scales more than make up for that.
    """
    rows, columns = (padded - size for padded, size in zip(spec.padded_shape, spec.shape, strict=True))
    if sensitivity is None:
        sensitivity = weight.new_ones(len(weight), dtype=torch.float32)
    if not spec.transforms_padding:
        return weight, hessian, sensitivity, signs
    hessian = None if hessian is None else F.pad(hessian, (0, columns) * 2)
    signs = F.pad(signs[0], (0, columns), value=1), F.pad(signs[1], (0, rows), value=1)
    return F.pad(weight, (0, columns, 0, rows)), hessian, F.pad(sensitivity, (0, rows) * sensitivity.dim()), signs


def _usable_costs(diagonal: Tensor) -> Tensor:
    costs = (diagonal / diagonal.max()).float()
    return costs if costs.isfinite().all() and diagonal.min() >= 0 else torch.ones_like(costs)


class _Rounding:
    """One matrix on its way through BlockLDLQ: rotated, padded and at the scale of the codebook."""

    def __init__(
        self,
        weight: Tensor,
        hessian: Tensor | None,
        sensitivity: Tensor | None,
        signs: tuple[Tensor, Tensor],
        values: Tensor,
        spec: MatrixSpec,
        sigma_reg: float,
        rho: float | None,
        columns: Tensor | None = None,
    ) -> None:
        self.stored = spec
        if spec.layout == "blocks":
            weight, hessian, sensitivity, signs = _for_blocks(weight, hessian, sensitivity, signs, spec)
            spec = spec.padded()
        (m, n), (height, width), self.spec = spec.shape, spec.padded_shape, spec
        self.peak = float(weight.abs().max()) or 1.0  # divided out first, so that no square overflows or vanishes
        weight = (weight.to(torch.promote_types(weight.dtype, torch.float32)) / self.peak).float()
        self.u, self.v = (given.to(weight, copy=True) for given in signs)
        self.rows = self.columns = weight.new_ones(())
        self.row_costs: Tensor | None = None
        if (given := sensitivity) is not None:
            weight, hessian, sensitivity, self.rows, self.columns = balanced(weight, hessian, given, columns)
            if given.dim() == 1:
                self.row_costs = _usable_costs(given)[:, None] / self.rows[:, None].square()
        rotated, self.feedback = rotate(weight, self.u, self.v, spec), feedback_for(hessian, self.u, spec, sigma_reg)
        self.outputs = feedback_for(sensitivity, self.v, spec, _SENSITIVITY_DAMPING, outputs=True)
        alpha = _shard_rms(rotated, spec) / values.float().square().mean().sqrt()
        scaled = F.pad(rotated / alpha.where(alpha > 0, 1), (0, width - n, 0, height - m))
        rho = search_scale(scaled, values, self.feedback, self.outputs, spec) if rho is None else rho
        self.weight, self.alpha, self.energy = scaled * rho, alpha / rho, self._energy(rotated)
        self.error = scaled.new_empty(width, height)  # transposed, so that the finished columns lie together

    def _energy(self, matrix: Tensor) -> float:
        left = matrix if self.outputs.hessian is None else self.outputs.hessian @ matrix
        if self.row_costs is not None:
            matrix = sharded_hadamard(matrix.T, self.spec.out_shards).T
            left = matrix * self.row_costs
        right = matrix if self.feedback.hessian is None else matrix @ self.feedback.hessian
        return float((left * right).sum(dtype=widest_float(matrix.device)))

    def target(self, block: slice) -> Tensor:
        """A column block, moved so as to make up for the errors to its right."""
        if self.feedback.matrix is None:
            return self.weight[:, block]
        return self.weight[:, block] + (self.feedback.matrix[block.stop :, block].T @ self.error[block.stop :]).T

    def result(self, words: Tensor, tlut: Tensor | None) -> QuantizedMatrix:
        spec, (m, n), alpha = self.spec, self.spec.shape, self.alpha.flatten() * self.peak
        proxy_error = self._energy(self.error.T[:m, :n] * self.alpha) / (self.energy or 1.0)
        SU, SV = (self.u * alpha, self.v) if spec.rcp == 1 else (self.u, self.v * alpha)
        note = "; ".join(side.note for side in (self.feedback, self.outputs) if side.note) or None
        SU, SV = (SU / self.columns)[: self.stored.in_features], (SV / self.rows)[: self.stored.out_features]
        return QuantizedMatrix(self.stored, store_tiles(words, spec), tlut, SU.clone(), SV.clone(), proxy_error, note)


def _round_together(
    batch: list[_Rounding], values: Tensor, tlut: Tensor | None, seam: int | None
) -> list[QuantizedMatrix]:
    """Last column block first, with one search for that block of every matrix."""
    spec, words = batch[0].spec, []
    for start in reversed(range(0, spec.padded_shape[1], spec.td_y)):
        block = slice(start, start + spec.td_y)
        targets = torch.cat([matrix.target(block) for matrix in batch])
        states = tail_biting_path(to_tiles(targets, spec)[:, 0], values, spec.code.K, seam)
        rounded = from_tiles(values.index_select(0, states.flatten()).view(len(states), 1, -1), spec)
        for matrix, part in zip(batch, rounded.chunk(len(batch)), strict=True):
            matrix.error[block] = (matrix.weight[:, block] - part).T
        words.append(reference.pack(states, spec.code))
    packed = torch.stack(words[::-1], dim=1).chunk(len(batch))
    return [matrix.result(part.clone(), tlut) for matrix, part in zip(batch, packed, strict=True)]


def _round_alone(matrix: _Rounding, values: Tensor, tlut: Tensor | None, seam: int | None) -> QuantizedMatrix:
    spec = matrix.spec
    error, words = round_two_sided(matrix.weight, matrix.feedback, matrix.outputs, values, spec, seam)
    matrix.error = error.T
    return matrix.result(words, tlut)


def _round_in_parts(
    start: Callable[[slice, Tensor | None], _Rounding],
    spec: MatrixSpec,
    values: Tensor,
    tlut: Tensor | None,
    seam: int | None,
) -> QuantizedMatrix:
    """For the layout of blocks, whose runs of rows share nothing but the columns' scales. The first part sets those."""
    step, columns, parts, energies = max(_PART_WEIGHTS // spec.in_features // 128, 32) * 128, None, [], []
    for first in range(0, spec.out_features, step):
        matrix = start(slice(first, first + step), columns)
        parts += _round_together([matrix], values, tlut, seam)
        columns = matrix.columns
        energies.append(matrix.energy * matrix.peak**2)
    error = sum(part.proxy_error * energy for part, energy in zip(parts, energies, strict=True)) / (sum(energies) or 1)
    trellis, SV = torch.cat([part.trellis for part in parts]), torch.cat([part.SV for part in parts])
    return replace(parts[0], spec=spec, trellis=trellis, SV=SV, proxy_error=error)


def _check_statistics(name: str, given: Sequence[Tensor | None], weights: Tensor, *shapes: tuple[int, ...]) -> None:
    if not isinstance(given, Sequence | Tensor):
        raise TypeError(f"{name} must be a sequence of tensors or Nones, got {type(given).__name__}")
    if len(given) != len(weights):
        raise ValueError(f"{name} must have one entry for each of the {len(weights)} matrices, got {len(given)}")
    for i, each in enumerate(given):
        _check_statistic(f"{name}[{i}]", each, "weights", weights, *shapes)


def _check_statistic(name: str, given: Tensor | None, owner: str, weight: Tensor, *shapes: tuple[int, ...]) -> None:
    if given is not None:
        rank = check_tensor(name, given).dim()
        check_float(name, given, next((shape for shape in shapes if len(shape) == rank), shapes[0]))
        check_same_device(owner, weight, **{name: given})


@torch.no_grad()
def quantize_matrices(
    weights: Tensor,
    hessians: Sequence[Tensor | None],
    codebook: Codebook,
    *,
    layout: str | None = None,
    td_x: int = 16,
    td_y: int = 16,
    rcp: int = 0,
    tp_rank: int = 8,
    blocks: tuple[int, int] = (0, 0),
    sigma_reg: float = 0.01,
    scale_override: float | None = None,
    seam: int | None = None,
    seed: int = 0,
    signs: tuple[Tensor, Tensor] | None = None,
    sensitivities: Sequence[Tensor | None] | None = None,
) -> list[QuantizedMatrix]:
    """`quantize_matrix` for a stack [B, out_features, in_features], whose searches run as one batch.

    Matrix i has `hessians[i]` and the signs of `seed + i`, or row i of `signs` ([B, in_features], [B, out_features]).
    No matrix affects another. The results share one spec and one copy of the table. A full matrix among the
    `sensitivities` makes the searches run one by one.
    """
    check_float("weights", weights)
    if weights.dim() != 3 or 0 in weights.shape[1:]:
        raise ValueError(f"weights must be a stack of matrices with rows and columns, got shape {list(weights.shape)}")
    count, m, n = weights.shape
    outputs = [None] * count if sensitivities is None else sensitivities
    _check_statistics("hessians", hessians, weights, (n, n))
    _check_statistics("sensitivities", outputs, weights, (m, m), (m,))
    for i, weight in enumerate(weights):
        check_finite(f"weights[{i}]", weight)
    if not 0 <= sigma_reg < math.inf:
        raise ValueError(f"sigma_reg must be finite and not negative, got {sigma_reg}")
    if scale_override is not None and not 0 < scale_override < math.inf:
        raise ValueError(f"scale_override must be finite and positive, got {scale_override}")
    if seam is not None:
        check_int("seam", seam, 1)
    if signs is not None:
        _check_signs(signs, weights.shape)
    layout = usual_layout(codebook.code, td_x, td_y, rcp) if layout is None else layout
    spec = MatrixSpec(codebook.code, m, n, layout, td_x, td_y, rcp, tp_rank, blocks)
    values = codebook.values(weights.device)
    if not values.any():
        raise ValueError("tlut must hold a value other than zero")
    tlut = None if codebook.tlut is None else codebook.tlut.detach().to(weights.device, copy=True)

    def start(i: int, rows: slice = slice(None), columns: Tensor | None = None) -> _Rounding:
        u, v = _random_signs(seed + i, spec) if signs is None else (signs[0][i], signs[1][i])
        costs, part = None if (output := outputs[i]) is None else output[rows], replace(spec, out_features=len(v[rows]))
        return _Rounding(
            weights[i, rows], hessians[i], costs, (u, v[rows]), values, part, sigma_reg, scale_override, columns
        )

    height, width = spec.padded_shape
    held = 8 * width * (height + width)  # float32: the weight and its error, the Hessian and its factor
    step = max((_CPU_BATCH_BYTES if weights.is_cpu else _GPU_BATCH_BYTES) // held, 1)
    results = []
    with torch.autocast(weights.device.type, enabled=False):
        if layout == "blocks" and m > _MOST_ROWS and all(each is None or each.dim() == 1 for each in outputs):
            return [_round_in_parts(functools.partial(start, i), spec, values, tlut, seam) for i in range(count)]
        for first in range(0, count, step):
            batch = [start(i) for i in range(count)[first : first + step]]
            if all(matrix.outputs.matrix is None for matrix in batch):
                results += _round_together(batch, values, tlut, seam)
            else:
                results += [_round_alone(matrix, values, tlut, seam) for matrix in batch]
    return results


def quantize_matrix(
    weight: Tensor,
    hessian: Tensor | None,
    codebook: Codebook,
    *,
    layout: str | None = None,
    td_x: int = 16,
    td_y: int = 16,
    rcp: int = 0,
    tp_rank: int = 8,
    blocks: tuple[int, int] = (0, 0),
    sigma_reg: float = 0.01,
    scale_override: float | None = None,
    seam: int | None = None,
    seed: int = 0,
    signs: tuple[Tensor, Tensor] | None = None,
    sensitivity: Tensor | None = None,
) -> QuantizedMatrix:
    """Quantizes a weight [out_features, in_features] of any shape, on its device.

    Args:
        weight: Must be finite.
        hessian: The mean of x xᵀ over the layer's inputs, or None to minimise the plain error. A singular, zero or
            non-finite one is damped further or left out, and the result's `note` says so.
        codebook: The code and table; the result has its own copy of the table.
        layout, td_x, td_y, rcp, tp_rank, blocks: See `MatrixSpec`. Wherever it fits, the layout is by default "blocks"
            for a byte-sum code and "kernel" for any other. In "blocks", each row and column always has its own scale.
        sigma_reg: Damping, as a share of the Hessian's mean diagonal.
        scale_override: The weights' root mean square as a share of the codebook's (ρ). By default it is searched for.
        seam: See `Codebook.quantize`.
        seed: Draws the random signs.
        signs: The signs of the inputs and of the outputs, instead of random ones.
        sensitivity: What errors in the outputs cost: the mean of g gᵀ over the gradients g of a loss by the outputs,
            or only its diagonal. With it, the error minimised is tr(G E H Eᵀ), and each row and column gets a scale of
            its own. A bad one is treated like a bad Hessian.
    """
    check_float("weight", weight)
    if weight.dim() != 2 or 0 in weight.shape:
        raise ValueError(f"weight must be a matrix with at least one row and column, got shape {list(weight.shape)}")
    check_finite("weight", weight)
    m, n = weight.shape
    _check_statistic("hessian", hessian, "weight", weight, (n, n))
    _check_statistic("sensitivity", sensitivity, "weight", weight, (m, m), (m,))
    if signs is not None:
        _check_signs(signs, weight.shape)
        signs = signs[0][None], signs[1][None]
    return quantize_matrices(
        weight[None], [hessian], codebook, layout=layout, td_x=td_x, td_y=td_y, rcp=rcp, tp_rank=tp_rank,
        blocks=blocks, sigma_reg=sigma_reg, scale_override=scale_override, seam=seam, seed=seed, signs=signs,
        sensitivities=[sensitivity],
    )[0]  # fmt: skip
