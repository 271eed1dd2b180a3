"""BlockLDLQ with feedback along both axes, which minimises tr(G E H Eᵀ), as in YAQA (Tseng et al., 2025).

With G and H factored as in `Feedback`, that is small when every tile of (I + A_out)ᵀ E (I + A_in) is. A tile's share
of it depends only on the tiles below it and to its right, so each anti-diagonal is one batch for the search.
"""

import torch
from torch import Tensor

from . import reference
from .hessian import Feedback
from .reference.packing import from_tiles, to_tiles
from .search import tail_biting_path
from .spec import MatrixSpec


def _by_block(side: Feedback, size: int, like: Tensor) -> Tensor:
    """A as [blocks, size, block]."""
    matrix = like.new_zeros(size, size) if side.matrix is None else side.matrix
    return matrix.view(size, len(side.weights), -1).transpose(0, 1)


def round_two_sided(
    weight: Tensor, inputs: Feedback, outputs: Feedback, values: Tensor, spec: MatrixSpec, seam: int | None
) -> tuple[Tensor, Tensor]:
    """For a padded matrix at the codebook's scale: its error E, and its packed tiles [down, across, words]."""
    (height, width), x, y = spec.padded_shape, spec.td_x, spec.td_y
    down, across = height // x, width // y
    # What goes by column block is stored last block first, so that an anti-diagonal is a slice of everything.
    a_in, a_out = _by_block(inputs, width, weight).flip(0), _by_block(outputs, height, weight).mT.contiguous()
    error, fed = weight.new_zeros(down, x, width), weight.new_zeros(across, height, y)  # E, and E (I + A_in)
    tiles = weight.view(down, x, across, y)
    words = torch.empty(down, across, spec.trellis_shape[1], dtype=torch.int16, device=weight.device)
    for diagonal in reversed(range(down + across - 1)):
        first, end = max(diagonal - across + 1, 0), min(diagonal + 1, down)
        rows, columns = slice(first, end), slice(across - 1 - diagonal + first, across - 1 - diagonal + end)
        i = torch.arange(first, end, device=weight.device)
        j, right, below = diagonal - i, (diagonal - end + 2) * y, (first + 1) * x
        from_right = error[rows, :, right:] @ a_in[columns, right:]
        wanted = tiles[i, :, j]
        target = wanted + from_right + a_out[rows, :, below:] @ fed[columns, below:]
        states = tail_biting_path(to_tiles(target.flatten(0, 1), spec)[:, 0], values, spec.code.K, seam)
        missed = wanted - from_tiles(values.index_select(0, states.flatten()).view(len(i), 1, -1), spec).view_as(wanted)
        error.view(down, x, across, y)[i, :, j] = missed
        fed.view(across, down, x, y)[across - 1 - j, i] = missed + from_right
        words[i, j] = reference.pack(states, spec.code)
    return error.view(height, width), words
