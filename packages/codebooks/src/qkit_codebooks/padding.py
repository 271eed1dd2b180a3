"""Layers whose last block has padding run as the layer of the padded size, whose extra scales are zero."""

import torch.nn.functional as F
from torch import Tensor

from .spec import MatrixSpec


def pad_layer(
    x: Tensor, SU: Tensor, SV: Tensor, bias: Tensor | None, spec: MatrixSpec
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """The arguments for `spec.padded()`. The scales may be those of stacked experts."""
    rows, columns = (padded - size for padded, size in zip(spec.padded_shape, spec.shape, strict=True))
    bias = None if bias is None else F.pad(bias, (0, rows))
    return F.pad(x, (0, columns)), F.pad(SU, (0, columns)), F.pad(SV, (0, rows)), bias
