"""Default tables. Each is a closed formula, so it is the same everywhere and ready at once."""

import math

import numpy as np
import torch
from torch import Tensor

from .code import Code

_GOLDEN = (math.sqrt(5) - 1) / 2


def _sunflower(count: int, angle: float) -> Tensor:
    """Points that cover a sector of the plane evenly at the standard normal density."""
    i = torch.arange(count, dtype=torch.float64, device="cpu") + 0.5
    radius = (-2 * torch.log1p(-i / count)).sqrt()
    phase = (i * _GOLDEN % 1) * angle
    return torch.stack([radius * phase.sin(), radius * phase.cos()], dim=1)


def _formula(code: Code) -> Tensor:
    count, V = 1 << code.tlut_bits, code.V
    i = torch.arange(count, dtype=torch.float64, device="cpu")
    match code.decode_mode, V:
        case "quantlut", 1:
            return torch.special.ndtri((i + 0.5) / count)[:, None]
        case "quantlut", 2:
            radius = (2 * torch.log(count / (count - i))).sqrt()
            return torch.stack([radius * i.sin(), radius * i.cos()], dim=1)
        case "quantlut_sym" | "lattice", 1:  # the hash supplies the sign
            return torch.special.ndtri(0.5 + (i + 0.5) / (2 * count))[:, None]
        case "quantlut_sym", 2:
            # The hash mirrors component 0, so half a plane avoids near-duplicates. The scale is QTIP's.
            points = _sunflower(count, math.pi)
            points[1::2, 0] *= -1
            return points * (math.sqrt(15 / 16) / points.std(correction=0))
        case "lattice", 2:
            return _sunflower(count, math.pi / 2)
        case _:  # numpy promises that this generator's stream never changes
            return torch.from_numpy(np.random.RandomState(0).standard_normal((count, V)))


def default_table(code: Code) -> Tensor | None:
    """The float32 table of a new codebook, or None for a computed mode."""
    return _formula(code).to(torch.get_default_device(), torch.float32) if code.has_table else None
