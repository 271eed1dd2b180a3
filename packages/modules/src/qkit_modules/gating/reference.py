"""The activation in plain PyTorch. It defines the kernel's result, and serves the CPU and gradients."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Activation(NamedTuple):
    """`gate * sigmoid(alpha * gate) * up`, with gate at most `limit` and up within ±limit.

    Attributes:
        interleaved: The gates are the even features and up is `up + 1`, as in gpt-oss. Or else the first half.
        gelu: GELU's approximation by tanh takes the place of `gate * sigmoid(alpha * gate)`.
    """

    interleaved: bool = False
    gelu: bool = False
    alpha: float = 1.0
    limit: float = math.inf


SWIGLU, GELU = Activation(), Activation(gelu=True)


def gate(x: Tensor, activation: Activation) -> Tensor:
    interleaved, gelu, alpha, limit = activation
    gates, ups = (x[..., ::2], x[..., 1::2]) if interleaved else x.tensor_split(2, -1)
    if limit < math.inf:
        gates, ups = gates.clamp(max=limit), ups.clamp(-limit, limit)
    if gelu:
        gates = F.gelu(gates, approximate="tanh")
    else:
        gates = F.silu(gates) if alpha == 1 else gates * torch.sigmoid(alpha * gates)
    return gates * (ups + 1 if interleaved else ups)
