"""The norm and the gate, for formats whose own kernels do not fold them in."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def begin(EARLY: tl.constexpr):
    """On Hopper a kernel starts while the one before it runs, and waits for it here."""
    if EARLY:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def norm_kernel(x, residual, weight, out, total, alpha, eps, N: tl.constexpr, BLOCK: tl.constexpr, EARLY: tl.constexpr):
    i = tl.arange(0, BLOCK)
    at = tl.program_id(0).to(tl.int64) * N + i
    begin(EARLY)
    v = tl.load(x + at, mask=i < N, other=0.0)
    scale = tl.load(weight + i, mask=i < N, other=0.0).to(tl.float32)
    if residual is not None:
        v = (v.to(tl.float32) * alpha + tl.load(residual + at, mask=i < N, other=0.0).to(tl.float32)).to(v.dtype)
        tl.store(total + at, v, mask=i < N)
    wide = v.to(tl.float32)
    tl.store(out + at, wide * tl.rsqrt(tl.sum(wide * wide) / N + eps) * scale, mask=i < N)


@triton.jit
def gate_kernel(x, out, N: tl.constexpr, BLOCK: tl.constexpr, EARLY: tl.constexpr):
    row = (tl.program_id(0) // tl.cdiv(N, BLOCK)).to(tl.int64)
    i = tl.program_id(0) % tl.cdiv(N, BLOCK) * BLOCK + tl.arange(0, BLOCK)
    begin(EARLY)
    gate = tl.load(x + 2 * N * row + i, mask=i < N).to(tl.float32)
    up = tl.load(x + 2 * N * row + N + i, mask=i < N).to(tl.float32)
    tl.store(out + N * row + i, gate * tl.sigmoid(gate) * up, mask=i < N)
