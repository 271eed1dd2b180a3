"""The Viterbi pass for any trellis, one sequence per program. viterbi.cu explains the recurrence."""

import triton
import triton.language as tl
from torch import Tensor

from ..._runtime.triton_launch import launch
from ..cuda.viterbi import HISTORY_BYTES


@triton.jit
def _costs(values, x, best, s, STEP_BITS: tl.constexpr, V: tl.constexpr):
    error = tl.zeros(s.shape, tl.float32)
    for v in tl.static_range(V):
        gap = tl.load(values + s * V + v).to(tl.float32) - tl.load(x + v)
        error += gap * gap
    return error + tl.load(best + (s >> STEP_BITS))


@triton.jit
def _cheapest(values, x, best, first, stride, count, STEP_BITS: tl.constexpr, V: tl.constexpr, BLOCK: tl.constexpr):
    """The cheapest of the states first, first + stride, ...; a tie goes to the smallest."""
    lowest, choice = tl.full((), float("inf"), tl.float32), first
    for start in range(0, count, BLOCK):
        cost = _costs(values, x, best, first + (start + tl.arange(0, BLOCK)) * stride, STEP_BITS, V)
        low, place = tl.min(cost, 0, return_indices=True)
        choice = tl.where(low < lowest, first + (start + place) * stride, choice)
        lowest = tl.minimum(low, lowest)
    return choice


@triton.jit(do_not_specialize=["rows", "steps"])
def viterbi_kernel(
    values, x, overlap, states, history, rows, steps,
    G: tl.constexpr, STEP_BITS: tl.constexpr, V: tl.constexpr, BLOCK_J: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    BRANCHES: tl.constexpr = 1 << STEP_BITS
    j, d = tl.arange(0, BLOCK_J), tl.arange(0, BLOCK_D)
    history += tl.program_id(0).to(tl.int64) * steps * G
    for row in range(tl.program_id(0), rows, tl.num_programs(0)):
        place = tl.cast(row, tl.int64) * steps
        step_x, best = x + place * V, history
        for start in range(0, G, BLOCK_J):
            opening = tl.zeros((BLOCK_J,), tl.float32)
            if overlap is not None:
                opening = tl.where(start + j == tl.load(overlap + row) & (G - 1), opening, float("inf"))
            tl.store(best + start + j, opening)
        for _ in range(steps - 1):
            tl.debug_barrier()
            for start in range(0, G, BLOCK_J):
                lowest = tl.full((BLOCK_D, BLOCK_J), float("inf"), tl.float32)
                for branch in range(0, BRANCHES, BLOCK_D):
                    s = (branch + d[:, None]) * G + start + j[None, :]
                    lowest = tl.minimum(lowest, _costs(values, step_x, best, s, STEP_BITS, V))
                tl.store(best + G + start + j, tl.min(lowest, 0))
            step_x, best = step_x + V, best + G
        tl.debug_barrier()

        if overlap is None:
            state = _cheapest(
                values, step_x, best, tl.zeros((), tl.int32), 1, G * BRANCHES, STEP_BITS, V, BLOCK_J * BLOCK_D
            )
        else:
            state = _cheapest(
                values, step_x, best, tl.load(overlap + row) & (G - 1), G, BRANCHES, STEP_BITS, V, BLOCK_D
            )
        tl.store(states + place + steps - 1, state)
        for back in range(1, steps):
            step_x, best = step_x - V, best - G
            state = _cheapest(values, step_x, best, state >> STEP_BITS, G, BRANCHES, STEP_BITS, V, BLOCK_D)
            tl.store(states + place + steps - 1 - back, state)
        tl.debug_barrier()


def constants(L: int, k: int, V: int) -> dict[str, int]:
    block_d = min(1 << k, 64)
    return {
        "G": 1 << (L - k),
        "STEP_BITS": k,
        "V": V,
        "BLOCK_J": min(1 << (L - k), 2048 // block_d),
        "BLOCK_D": block_d,
    }


def viterbi(x: Tensor, values: Tensor, L: int, k: int, overlap: Tensor | None, states: Tensor) -> None:
    """Fills `states`."""
    rows, steps = states.shape
    programs = min(rows, 2048, max(HISTORY_BYTES // (4 * steps << (L - k)), 1))
    history = x.new_empty(programs, steps, 1 << (L - k))
    # One stage: a pipelined loop could load costs before the barrier that they wait for.
    launch(
        viterbi_kernel, programs, values, x, overlap, states, history, rows, steps, **constants(L, k, values.shape[1]),
        num_stages=1,
    )  # fmt: skip
