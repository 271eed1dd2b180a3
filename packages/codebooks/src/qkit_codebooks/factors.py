"""The small dense factor F of the transform M_n = (F ⊗ Sylvester) / sqrt(n)."""

import functools
import math

import torch
from torch import Tensor

_PALEY_I = (12, 20, 60, 108, 140)
_PALEY_II = (28, 36)
# The first half of the first row of four symmetric circulants.
_WILLIAMSON = {
    52: ("+-+--++", "+---+++", "++-+--+", "+----+-"),
    116: ("++--+--+-+++-++", "++++-++-+---+++", "+-+---++--+-+++", "+++---++--+-+--"),
    124: ("+--+++-+--+----+", "+--+++-+--+----+", "+-----+++-+-+--+", "++++++---+-+-++-"),
    156: ("+++--+-+-----+--++--", "++++---+--++----+-+-", "+++--++-+---+-+--+--", "+---++-+-+-----+++-+"),
    172: ("+---++--++++-+-+++-++-", "++-++++++----+-+--++-+", "+++-+-++--+-+-++++-+--", "++---++++-+--+--++----"),
}
# Above this order a factor is applied by FFT, not as a matrix.
LARGEST_DENSE = 1024


def factor_order(n: int) -> int:
    """The order of F: 1, one of QTIP's twelve, or else the odd part of n."""
    odd = n // (n & -n)
    return 4 * odd if n % 4 == 0 and 4 * odd in (*_PALEY_I, *_PALEY_II, *_WILLIAMSON) else odd


def transform_name(n: int) -> str:
    """What a checkpoint records: "hadamard" where QTIP defines M_n, and "hartley" for every other size."""
    order = factor_order(n)
    return "hartley" if order > 1 and order % 2 else "hadamard"


def _circulant(first_row: list[int]) -> Tensor:
    i = torch.arange(len(first_row))
    return torch.tensor(first_row, dtype=torch.float64)[(i - i[:, None]) % len(first_row)]


def _jacobsthal(q: int) -> Tensor:
    squares = {a * a % q for a in range(1, q)}
    return _circulant([0] + [1 if a in squares else -1 for a in range(1, q)]).T


def _blocks(*rows: list[Tensor]) -> Tensor:
    return torch.cat([torch.cat(row, dim=1) for row in rows])


def _construct(order: int) -> Tensor:
    if order in _PALEY_I:
        matrix = torch.ones(order, order, dtype=torch.float64)
        matrix[0, 1:] = -1
        matrix[1:, 1:] = _jacobsthal(order - 1) + torch.eye(order - 1)
        return matrix
    if order in _PALEY_II:
        p = torch.nn.functional.pad(_jacobsthal(order // 2 - 1), (1, 0, 1, 0), value=1)
        p[0, 0] = 0
        eye = torch.eye(order // 2)
        return _blocks([p + eye, p - eye], [p - eye, -p - eye])
    if order in _WILLIAMSON:
        a, b, c, d = (_circulant([1 if s == "+" else -1 for s in half + half[:0:-1]]) for half in _WILLIAMSON[order])
        return _blocks([a, b, c, d], [-b, a, -d, c], [-c, d, a, -b], [-d, -c, b, a])
    # Hartley's matrix. At an odd order no entry is zero, and none exceeds sqrt(2).
    i = torch.arange(order)
    angle = (i[:, None] * i % order).double() * (2 * math.pi / order)
    return angle.cos() + angle.sin()


@functools.cache
def factor(order: int, transpose: bool = False, dtype: torch.dtype = torch.float64) -> Tensor:
    """F or its transpose, on the CPU, with F Fᵀ = order · I. Shared: do not modify it."""
    with torch.device("cpu"), torch.inference_mode(False):
        matrix = _construct(order)
        return (matrix.T if transpose else matrix).to(dtype).contiguous()


def sylvester_matrix(order: int) -> Tensor:
    step = torch.tensor([[1.0, 1.0], [1.0, -1.0]], dtype=torch.float64, device="cpu")
    return functools.reduce(torch.kron, [step] * (order.bit_length() - 1), step[:1, :1])


def left_factor(n: int, width: int, transpose: bool, size: int) -> Tensor:
    """L with M_n = (L ⊗ Sylvester(width)) / sqrt(n), or its transpose, padded with zeros to [size, size]."""
    height, order = n // width, factor_order(n)
    left = torch.kron(factor(order, transpose), sylvester_matrix(height // order))
    return torch.nn.functional.pad(left, (0, size - height, 0, size - height))
