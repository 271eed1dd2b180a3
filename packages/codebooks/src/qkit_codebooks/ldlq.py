"""Quantizes a weight matrix: incoherence processing, a scale search, then BlockLDLQ."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from . import reference
from ._checks import check_finite, check_float, check_int, check_same_device, check_shape, check_tensor
from .codebook import Codebook
from .hessian import Feedback, feedback_for
from .linear import rotated_matrix
from .reference.packing import from_tiles, store_tiles, to_tiles
from .scale import search_scale
from .search import tail_biting_path
from .spec import MatrixSpec, fits_kernel_layout
from .transform import sharded_hadamard


@dataclass(frozen=True)
class QuantizedMatrix:
    """The result of `quantize_matrix`: the arguments of `trellis_linear`, and how well they fit.

    Attributes:
        proxy_error: tr(E H Eᵀ) / tr(W H Wᵀ) for the error E and the damped Hessian H.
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
    """The root mean square of each entry's shard: [1, n] if the inputs are sharded, otherwise [m, 1]."""
    m, n = spec.shape
    parts = rotated.reshape(spec.out_shards, m // spec.out_shards, spec.in_shards, n // spec.in_shards)
    rms = parts.square().mean((1, 3)).sqrt().flatten()
    return (
        rms.repeat_interleave(n // len(rms))[None] if spec.rcp == 1 else rms.repeat_interleave(m // len(rms))[:, None]
    )


def _round_blocks(
    weight: Tensor, values: Tensor, feedback: Feedback, spec: MatrixSpec, seam: int | None
) -> tuple[Tensor, Tensor]:
    """The packed tiles and the error of a padded matrix, last column block first, each making up for those before."""
    error, words = torch.empty_like(weight.T, memory_format=torch.contiguous_format), []
    for start in reversed(range(0, weight.shape[1], spec.td_y)):
        block, after = slice(start, start + spec.td_y), slice(start + spec.td_y, None)
        target = weight[:, block]
        if feedback.matrix is not None:
            target = target + (feedback.matrix[after, block].T @ error[after]).T
        states = tail_biting_path(to_tiles(target, spec)[:, 0], values, spec.code.K, seam)
        error[block] = (weight[:, block] - from_tiles(values[states].flatten(1)[:, None], spec)).T
        words.append(reference.pack(states, spec.code))
    return torch.stack(words[::-1], dim=1), error.T


def _energy(matrix: Tensor, hessian: Tensor | None) -> float:
    return float((matrix * (matrix if hessian is None else matrix @ hessian)).sum(dtype=torch.float64))


def _signs(signs: tuple[Tensor, Tensor] | None, seed: int, weight: Tensor) -> tuple[Tensor, Tensor]:
    sizes = weight.shape[::-1]
    if signs is None:  # drawn on the CPU, so that every device gets the same
        generator = torch.Generator().manual_seed(seed)
        u, v = (2 * torch.randint(2, (size,), generator=generator, device="cpu") - 1 for size in sizes)
        return u.to(weight), v.to(weight)
    for i, (given, size) in enumerate(zip(signs, sizes, strict=True)):
        check_shape(f"signs[{i}]", check_tensor(f"signs[{i}]", given), (size,))
        if (wrong := given.abs() != 1).any():
            raise ValueError(f"signs[{i}] must hold only 1 and -1, got {given[wrong][0].item()}")
    return signs[0].to(weight, copy=True), signs[1].to(weight, copy=True)


@torch.no_grad()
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
    sigma_reg: float = 0.01,
    scale_override: float | None = None,
    seam: int | None = None,
    seed: int = 0,
    signs: tuple[Tensor, Tensor] | None = None,
) -> QuantizedMatrix:
    """Quantizes a weight [out_features, in_features] of any shape, on its device.

    Args:
        weight: Must be finite.
        hessian: The mean of x xᵀ over the layer's inputs, or None to minimise the plain error. A singular, zero or
            non-finite one is damped further or left out, and the result's `note` says so.
        codebook: The code and table; the result has its own copy of the table.
        layout, td_x, td_y, rcp, tp_rank: See `MatrixSpec`. The layout is "kernel" by default wherever it fits.
        sigma_reg: Damping, as a share of the Hessian's mean diagonal.
        scale_override: The weights' root mean square as a share of the codebook's (ρ). By default it is searched for.
        seam: See `Codebook.quantize`.
        seed: Draws the random signs.
        signs: The signs of the inputs and of the outputs, instead of random ones.
    """
    check_float("weight", weight)
    if weight.dim() != 2 or 0 in weight.shape:
        raise ValueError(f"weight must be a matrix with at least one row and column, got shape {list(weight.shape)}")
    check_finite("weight", weight)
    m, n = weight.shape
    if hessian is not None:
        check_float("hessian", hessian, (n, n))
        check_same_device("weight", weight, hessian=hessian)
    if not 0 <= sigma_reg < math.inf:
        raise ValueError(f"sigma_reg must be finite and not negative, got {sigma_reg}")
    if scale_override is not None and not 0 < scale_override < math.inf:
        raise ValueError(f"scale_override must be finite and positive, got {scale_override}")
    if seam is not None:
        check_int("seam", seam, 1)
    if layout is None:
        layout = "kernel" if fits_kernel_layout(codebook.code, td_x, td_y) else "plain"
    spec = MatrixSpec(codebook.code, m, n, layout, td_x, td_y, rcp, tp_rank)
    values = codebook.values(weight.device)
    if not values.any():
        raise ValueError("tlut must hold a value other than zero")

    with torch.autocast(weight.device.type, enabled=False):
        peak = float(weight.abs().max()) or 1.0  # divided out first, so that no square overflows or vanishes
        weight = (weight.to(torch.promote_types(weight.dtype, torch.float32)) / peak).float()
        u, v = _signs(signs, seed, weight)
        rotated, feedback = rotate(weight, u, v, spec), feedback_for(hessian, u, spec, sigma_reg)
        alpha = _shard_rms(rotated, spec) / values.float().square().mean().sqrt()
        height, width = spec.padded_shape
        scaled = F.pad(rotated / alpha.where(alpha > 0, 1), (0, width - n, 0, height - m))
        rho = search_scale(scaled, values, feedback, spec) if scale_override is None else scale_override
        words, error = _round_blocks(scaled * rho, values, feedback, spec, seam)
        alpha = alpha / rho
        proxy_error = _energy(error[:m, :n] * alpha, feedback.hessian) / (_energy(rotated, feedback.hessian) or 1.0)

    alpha = alpha.flatten() * peak
    SU, SV = (u * alpha, v) if rcp == 1 else (u, v * alpha)
    tlut = None if codebook.tlut is None else codebook.tlut.detach().to(weight.device, copy=True)
    return QuantizedMatrix(spec, store_tiles(words, spec), tlut, SU, SV, proxy_error, feedback.note)
