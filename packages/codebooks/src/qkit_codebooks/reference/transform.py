"""The orthogonal transform M_n."""

import math

import torch
from torch import Tensor

from ..factors import LARGEST_DENSE, factor, factor_order


def hadamard(x: Tensor, transpose: bool = False) -> Tensor:
    """M_n, or its transpose, applied to the last axis. Computes in float32 or better; returns the dtype of x."""
    if x.numel() == 0:
        return x.clone()
    n = x.shape[-1]
    order = factor_order(n)
    y = x.to(torch.promote_types(x.dtype, torch.float32))
    span = 1
    while span < n // order:
        low, high = y.reshape(-1, 2, span).unbind(1)
        y, span = torch.stack([low + high, low - high], dim=1), 2 * span
    y = y.reshape(-1, order, span)
    if order > LARGEST_DENSE:  # always Hartley's matrix, which is symmetric
        spectrum = torch.fft.fft(y, dim=1)
        y = spectrum.real - spectrum.imag
    elif order > 1:
        y = factor(order, transpose).to(y) @ y
    return (y / math.sqrt(n)).reshape(x.shape).to(x.dtype)
