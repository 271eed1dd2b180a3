"""The activation, for formats whose own kernels do not fold it in."""

import triton
import triton.language as tl
from torch import Tensor

from ...._runtime.triton_launch import launch, wait_for_earlier_kernels
from ...reference import Activation

_BLOCK = 1024


@triton.jit
def gate_kernel(
    x, out, alpha, limit, N: tl.constexpr, BLOCK: tl.constexpr, INTERLEAVED: tl.constexpr, GELU: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    row, first = (tl.program_id(0) // tl.cdiv(N, BLOCK)).to(tl.int64), tl.program_id(0) % tl.cdiv(N, BLOCK) * BLOCK
    own, i, both = x + 2 * N * row, first + tl.arange(0, BLOCK), 2 * first + tl.arange(0, 2 * BLOCK)
    wait_for_earlier_kernels(PDL)
    if INTERLEAVED:
        gate, up = tl.split(tl.reshape(tl.load(own + both, mask=both < 2 * N).to(tl.float32), (BLOCK, 2)))
    else:
        gate, up = tl.load(own + i, mask=i < N).to(tl.float32), tl.load(own + N + i, mask=i < N).to(tl.float32)
    gate, up = tl.where(gate > limit, limit, gate), tl.where(up > limit, limit, tl.where(up < -limit, -limit, up))
    inner = 1.5957691216057308 * (gate + 0.044715 * gate * gate * gate) if GELU else alpha * gate  # tanh, as a sigmoid
    tl.store(out + N * row + i, gate * tl.sigmoid(inner) * (up + 1 if INTERLEAVED else up), mask=i < N)


def gate(x: Tensor, activation: Activation) -> Tensor:
    out, (interleaved, gelu, *numbers) = x.new_empty(*x.shape[:-1], n := x.shape[-1] // 2), activation
    programs = x.shape[:-1].numel() * -(-n // _BLOCK)
    launch(gate_kernel, programs, x.contiguous(), out, *numbers, n, _BLOCK, interleaved, gelu, num_stages=1)
    return out
