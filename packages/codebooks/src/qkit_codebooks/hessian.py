"""From the statistics of a layer's inputs, or of its outputs, to the error feedback of BlockLDLQ."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ._runtime.cards import widest_float
from .spec import MatrixSpec
from .transform import sharded_hadamard


@dataclass(frozen=True)
class Feedback:
    """H′ = (A + I) B Bᵀ (A + I)ᵀ, with A strictly block lower triangular and B block diagonal.

    Attributes:
        hessian: H′ [n, n], damped and rotated, in units of its mean diagonal; None stands for the identity.
        matrix: A, of the padded width; None stands for zero.
        weights: tr(B Bᵀ) of each column block: what an error there costs.
        note: What was wrong with the Hessian and what was done about it, or None.
    """

    hessian: Tensor | None
    matrix: Tensor | None
    weights: Tensor
    note: str | None = None

    def spread(self) -> Tensor:
        """For each block, the variance that feedback adds to its weights, in units of the rounding error's."""
        if self.matrix is None:
            return torch.zeros_like(self.weights)
        return self.matrix.square().sum(0).view(len(self.weights), -1).mean(1)


def _factored(damped: Tensor, width: int, side: int, note: str | None) -> Feedback | None:
    n, eye = len(damped), torch.eye(width, dtype=torch.float32, device=damped.device)
    lower = eye.clone()  # padding columns neither give nor take feedback
    lower[:n, :n], failed = torch.linalg.cholesky_ex(damped)
    columns = lower.view(width, -1, side).transpose(0, 1)
    blocks = lower.view(-1, side, width // side, side).diagonal(dim1=0, dim2=2).permute(2, 0, 1)
    matrix = torch.linalg.solve_triangular(blocks, columns, upper=False, left=False).transpose(0, 1).flatten(1) - eye
    if failed or not matrix.isfinite().all():
        return None
    return Feedback(damped, matrix, blocks.square().sum((1, 2)), note)


def feedback_for(
    hessian: Tensor | None, signs: Tensor, spec: MatrixSpec, sigma_reg: float, outputs: bool = False
) -> Feedback:
    """Never fails: a Hessian that cannot be factored is damped further, and as a last resort left out."""
    if outputs:
        name, width, side, shards = "the sensitivity", spec.padded_shape[0], spec.td_x, spec.out_shards
    else:
        name, width, side, shards = "the Hessian", spec.padded_shape[1], spec.td_y, spec.in_shards

    def without(reason: str | None) -> Feedback:
        return Feedback(None, None, signs.new_ones(width // side), reason and f"{name} {reason}; quantized without it")

    if hessian is None:
        return without(None)
    if not hessian.isfinite().all():
        return without("is not finite")
    size = hessian.diagonal().to(widest_float(hessian.device)).mean()
    if size <= 0:
        return without("is zero" if size == 0 else "is negative")
    rotated = (hessian.to(torch.promote_types(hessian.dtype, torch.float32)) / size).float() * signs * signs[:, None]
    for _ in range(2):
        rotated = sharded_hadamard(rotated, shards, transpose=True).T

    for sigma in (sigma_reg, *(s for s in (0.01, 0.1, 1.0) if s > sigma_reg)):
        damped = rotated.clone()
        damped.diagonal().add_(sigma)
        note = None if sigma == sigma_reg else f"{name} is singular or indefinite; damping raised to {sigma}"
        if found := _factored(damped, width, side, note):
            return found
    return without("is indefinite")
