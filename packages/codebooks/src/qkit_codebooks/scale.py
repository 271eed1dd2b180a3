"""Finds the scale at which a matrix meets its codebook with the least error."""

import torch
from torch import Tensor

from .hessian import Feedback
from .reference.packing import to_tiles
from .search import free_path
from .spec import MatrixSpec

_COARSE = (0.5, 0.62, 0.74, 0.86, 1.0, 1.18)
_FINE = (-0.12, -0.04, 0.04, 0.12)  # log offsets, evenly spaced; the error is close to a parabola over this range


def _errors(tiles: Tensor, gains: Tensor, values: Tensor, K: int) -> Tensor:
    """The mean squared error of the tiles, in their own units, when each gain scales them for the search."""
    scaled = (gains[:, None, None] * tiles).flatten(0, 1)
    error = values[free_path(scaled, values, K)].flatten(1) - scaled
    return error.view(len(gains), -1).square().mean(1) / gains.square()


def search_scale(weight: Tensor, values: Tensor, feedback: Feedback, outputs: Feedback, spec: MatrixSpec) -> float:
    """The best ρ for a padded matrix whose root mean square is that of `values`, judged on a sample of its tiles."""
    tiles, generator = to_tiles(weight, spec), torch.Generator().manual_seed(0)
    count = min(max(tiles.shape[0] * tiles.shape[1] // 64, 32), 256)
    # Sample each column block as often as its error counts, and leave out blocks of pure padding.
    real_rows, real_columns = -(-spec.out_features // spec.td_x), -(-spec.in_features // spec.td_y)
    rows = torch.randint(real_rows, (count,), generator=generator, device="cpu")
    columns = torch.multinomial(feedback.weights[:real_columns].cpu(), count, replacement=True, generator=generator)
    sample = tiles[rows, columns]

    coarse = weight.new_tensor(_COARSE)
    error, best = _errors(sample[: count // 4], coarse, values, spec.code.K).min(0)
    spread = feedback.spread()[columns]  # LDLQ adds earlier errors to a block before it searches it, which widens it
    spread = spread + (1 + spread) * outputs.spread()[rows]
    if feedback.matrix is not None or outputs.matrix is not None:
        noise = torch.randn(sample.shape, generator=generator, dtype=torch.float32, device="cpu").to(sample.device)
        sample = sample + (error * spread[:, None]).sqrt() * noise

    offsets = weight.new_tensor(_FINE)
    errors = _errors(sample, coarse[best] * offsets.exp(), values, spec.code.K)
    # The vertex of the least-squares parabola, which averages out the noise of so small a sample.
    square = offsets.square() - offsets.square().mean()
    slope, curve = (errors @ offsets) / (offsets @ offsets), (errors @ square) / (square @ square)
    offset = (-slope / (2 * curve)).clamp(_FINE[0], _FINE[-1]) if curve > 0 else offsets[errors.argmin()]
    return float(coarse[best] * offset.exp())
