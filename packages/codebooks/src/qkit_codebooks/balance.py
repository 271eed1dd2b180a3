"""A scale for each row and column, so that noise, which the transforms spread evenly, lands where it costs least.

With ideal feedback the best scales would give all rows and columns one norm, and with none they would be
(cost / squared norm)^¼. The powers below lie between: they did best on held-out statistics of SmolLM2's layers.
"""

import torch
from torch import Tensor

from ._runtime.cards import widest_float

_WITH_FEEDBACK, _WITHOUT = (0.125, 0.5), (0.25, 0.25)  # the powers of the cost, and of 1 / the squared norm
_MOST = 16.0  # so that a scaled activation still fits float16


def _log_ratio(squares: Tensor) -> Tensor:
    """To their median. What is not positive and finite says nothing, and gets 0."""
    logs = squares.to(widest_float(squares.device)).log()
    logs = logs.where(logs.isfinite(), torch.nan)
    return (logs - logs.nanmedian()).nan_to_num(0).float()


def _scales(statistic: Tensor | None, squares: Tensor) -> Tensor:
    if statistic is None:
        statistic = torch.ones_like(squares)
    costs, powers = (statistic, _WITHOUT) if statistic.dim() == 1 else (statistic.diagonal(), _WITH_FEEDBACK)
    return (powers[0] * _log_ratio(costs) - powers[1] * _log_ratio(squares)).exp().clamp(1 / _MOST, _MOST)


def balanced(
    weight: Tensor, hessian: Tensor | None, sensitivity: Tensor, columns: Tensor | None = None
) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor, Tensor]:
    """diag(r) W diag(c); the Hessian that goes with it, and the sensitivity if it is a matrix; r; and c.

    With `columns`, that is c.
    """
    squares, c = weight.square(), weight.new_ones(weight.shape[1]) if columns is None else columns
    for _ in range(2):
        r = _scales(sensitivity, squares @ c.square())
        c = _scales(hessian, r.square() @ squares) if columns is None else columns
    hessian = None if hessian is None else hessian / c / c[:, None]
    return weight * r[:, None] * c, hessian, sensitivity / r / r[:, None] if sensitivity.dim() == 2 else None, r, c
