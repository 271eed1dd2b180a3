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

_PACKED_ROWS = 16  # of tiles, at a time, since packing takes a number for each bit


def _by_block(side: Feedback, size: int, like: Tensor) -> Tensor:
    """A as [blocks, size, block]."""
    matrix = like.new_zeros(size, size) if side.matrix is None else side.matrix
    return matrix.view(size, len(side.weights), -1).transpose(0, 1)


def _anti_diagonal(tiles: Tensor, diagonal: int, rows: slice) -> Tensor:
    """A view of `tiles[i, diagonal - i]` for those rows. Indexing would launch more kernels than all the rest."""
    down, across, *inner = tiles.stride()
    start = int(tiles.storage_offset()) + rows.start * down + (diagonal - rows.start) * across
    return tiles.as_strided((rows.stop - rows.start, *tiles.shape[2:]), (down - across, *inner), start)


def round_two_sided(
    weight: Tensor, inputs: Feedback, outputs: Feedback, values: Tensor, spec: MatrixSpec, seam: int | None
) -> tuple[Tensor, Tensor]:
    """For a padded matrix at the codebook's scale: its error E, and its packed tiles [down, across, words]."""
    (height, width), x, y = spec.padded_shape, spec.td_x, spec.td_y
    down, across = height // x, width // y
    # What goes by column block is stored last block first, so that an anti-diagonal is a slice of everything.
    a_in, a_out = _by_block(inputs, width, weight).flip(0), _by_block(outputs, height, weight).mT.contiguous()
    error, fed = weight.new_zeros(down, x, width), weight.new_zeros(across, height, y)  # E, and E (I + A_in)
    tiles, errors = (each.view(down, x, across, y).transpose(1, 2) for each in (weight.contiguous(), error))
    paths = torch.empty(down, across, x * y // values.shape[1], dtype=torch.int32, device=weight.device)
    for diagonal in reversed(range(down + across - 1)):
        first, end = max(diagonal - across + 1, 0), min(diagonal + 1, down)
        rows, columns = slice(first, end), slice(across - 1 - diagonal + first, across - 1 - diagonal + end)
        right, below = (diagonal - end + 2) * y, (first + 1) * x
        from_right, wanted = error[rows, :, right:] @ a_in[columns, right:], _anti_diagonal(tiles, diagonal, rows)
        target = torch.baddbmm(wanted + from_right, a_out[rows, :, below:], fed[columns, below:])
        states = tail_biting_path(to_tiles(target.flatten(0, 1), spec)[:, 0], values, spec.code.K, seam)
        rounded = from_tiles(values.index_select(0, states.flatten()).view(len(states), 1, -1), spec).view_as(wanted)
        missed = torch.sub(wanted, rounded, out=_anti_diagonal(errors, diagonal, rows))
        torch.add(missed, from_right, out=fed.view(across, down, x, y).diagonal(first - columns.start).permute(2, 0, 1))
        _anti_diagonal(paths, diagonal, rows).copy_(states)
    return error.view(height, width), torch.cat([reference.pack(part, spec.code) for part in paths.split(_PACKED_ROWS)])
