"""A stable counting sort of gates by expert, with no atomics.

A gate's position is the sum of three counts: the gates of lower experts, its own expert's in earlier blocks of tokens,
and those earlier in its own block. How a program learns the first two depends on the number of blocks:

    ALONE    one block     it counts for itself, so the whole routing is one launch
    SUMMED   a few         `select_kernel` wrote each block's counts, and it adds them up
    SCANNED  any number    `scan_kernel` has added them up, which keeps the work linear
"""

import triton
import triton.language as tl

from .launch import begin
from .triton_select import block_gates, count

ALONE, SUMMED, SCANNED = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)
SUMMED_COUNTS = tl.constexpr(8192)  # the most that a program adds up for itself
SCAN_EXPERTS = tl.constexpr(4)
MAP_PAIRS = tl.constexpr(8192)  # (entry of block_pid_map, expert) pairs that a program compares


@triton.jit(do_not_specialize=["blocks"])
def scan_kernel(counts, blocks, E_PAD: tl.constexpr, SCAN_BLOCKS: tl.constexpr, EARLY: tl.constexpr):
    """Replaces each block's counts by the sums over earlier blocks, and puts the totals in a last row."""
    begin(EARLY)
    counts += tl.program_id(0) * SCAN_EXPERTS + tl.arange(0, SCAN_EXPERTS)[None, :]
    total = tl.zeros((1, SCAN_EXPERTS), tl.int32)
    for start in range(0, blocks + 1, SCAN_BLOCKS):
        block = start + tl.arange(0, SCAN_BLOCKS)[:, None]
        place = counts + block.to(tl.int64) * E_PAD
        own = tl.load(place, mask=block < blocks, other=0)
        tl.store(place, total + tl.cumsum(own, 0) - own, mask=block <= blocks)
        total += tl.sum(own, 0, keep_dims=True)


@triton.jit
def _write_tables(tables, hist, job, length, E: tl.constexpr, E_PAD: tl.constexpr):
    """Job 4 * c + i writes chunk c of the map for blocks of 16 << i; the first jobs write the short tables too."""
    ENTRIES: tl.constexpr = MAP_PAIRS // E_PAD
    expert, i = tl.arange(0, E_PAD), job % 4
    blocks = (hist + (16 << i) - 1) >> (4 + i)
    ends = tl.cumsum(blocks, 0)
    if job < 4:
        starts = tables + E + (i + 1) * (E + 1)
        tl.store(starts, 0)
        tl.store(starts + 1 + expert, ends, mask=expert < E)
    if job == 3:
        tl.store(tables + expert, hist, mask=expert < E)
        tl.store(tables + E, 0)
        tl.store(tables + E + 1 + expert, tl.cumsum(hist, 0), mask=expert < E)
    entry, total = job // 4 * ENTRIES + tl.arange(0, ENTRIES), tl.sum(blocks, 0)
    value = tl.full((ENTRIES,), -1, tl.int32)
    if job // 4 * ENTRIES < total:
        # Each expert that ends before an entry takes its blocks from the high half, and adds 1 to the low half.
        passed = tl.sum(tl.where(ends[None, :] <= entry[:, None], (blocks[None, :] << 16) - 1, 0), 1)
        value = tl.where(entry < total, (entry << 16) - passed, -1)
    tl.store(tables + E + 5 * (E + 1) + i * length + entry, value, mask=entry < length)


@triton.jit(do_not_specialize=["length"])
def tables_kernel(hist, tables, length, E: tl.constexpr, E_PAD: tl.constexpr, EARLY: tl.constexpr):
    begin(EARLY)
    expert = tl.arange(0, E_PAD)
    _write_tables(
        tables, tl.load(hist + expert, mask=expert < E, other=0).to(tl.int32), tl.program_id(0), length, E, E_PAD
    )


@triton.jit(do_not_specialize=["tokens", "n_rows", "blocks", "length"])
def place_kernel(
    x, given, expert_map, limit, counts, gate_scal, gates, positions, tables, tokens, n_rows, blocks, length,
    E: tl.constexpr, K: tl.constexpr, E_PAD: tl.constexpr, K_PAD: tl.constexpr, TOKENS: tl.constexpr,
    MAPPED: tl.constexpr, WEIGHTING: tl.constexpr, COUNTED: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """The first `blocks` programs each place a block's gates; the others write the tables."""
    begin(EARLY)
    GATES: tl.constexpr = TOKENS * K_PAD
    block, expert = tl.minimum(tl.program_id(0), blocks - 1), tl.arange(0, E_PAD)
    rows = block * TOKENS + tl.arange(0, TOKENS)[:, None]
    weights, ids = block_gates(x, given, expert_map, limit, n_rows, rows, E, K, E_PAD, K_PAD, MAPPED, WEIGHTING)
    weights, ids = tl.reshape(weights, (GATES,)), tl.reshape(ids, (GATES,))
    if COUNTED == ALONE:
        hist, earlier = count(ids, E_PAD), tl.zeros((E_PAD,), tl.int32)
    elif COUNTED == SUMMED:
        other = tl.arange(0, SUMMED_COUNTS // E_PAD)[:, None]
        every = tl.load(counts + other * E_PAD + expert[None, :], mask=other < blocks, other=0)
        hist, earlier = tl.sum(every, 0), tl.sum(tl.where(other < block, every, 0), 0)
    else:
        hist = tl.load(counts + blocks.to(tl.int64) * E_PAD + expert)
        earlier = tl.load(counts + block.to(tl.int64) * E_PAD + expert)

    if tl.program_id(0) >= blocks:
        _write_tables(tables, hist, tl.program_id(0) - blocks, length, E, E_PAD)
    else:
        own = tl.arange(0, GATES)
        row, live = block * TOKENS + own // K_PAD, ids >= 0
        gate, inside = row * K + own % K_PAD, (row < tokens) & (own % K_PAD < K)
        ahead = tl.sum(((ids[:, None] == ids[None, :]) & (own[:, None] < own[None, :])).to(tl.int32), 0)
        position = tl.gather(tl.cumsum(hist, 0) - hist + earlier, tl.maximum(ids, 0), 0) + ahead
        tl.store(positions + gate, tl.where(live, position, -1), mask=inside)
        # No gate lands after the last live position, so the block that owns those flat ids can fill them.
        unused = inside & (gate >= tl.sum(hist, 0))
        tl.store(gates + position, gate, mask=live)
        tl.store(gates + gate, -1, mask=unused)
        tl.store(gate_scal + position, weights, mask=live)
        tl.store(gate_scal + gate, 0.0, mask=unused)


@triton.jit(do_not_specialize=["n_gates", "length"])
def align_kernel(
    gates, hist, names, sorted_ids, expert_ids, padded_length, n_gates, length,
    E: tl.constexpr, E_PAD: tl.constexpr, BLOCK: tl.constexpr, CHUNK: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """Writes one block of vLLM's layout from the sorted gates."""
    begin(EARLY)
    block, expert = tl.program_id(0), tl.arange(0, E_PAD)
    sizes = tl.load(hist + expert, mask=expert < E, other=0)
    blocks = (sizes + BLOCK - 1) // BLOCK
    passed = tl.cumsum(blocks, 0) <= block
    owner, first_gate = tl.sum(passed.to(tl.int32), 0), tl.sum(tl.where(passed, sizes, 0), 0)
    size, skipped = (
        tl.load(hist + owner, mask=owner < E, other=0),
        (block - tl.sum(tl.where(passed, blocks, 0), 0)) * BLOCK,
    )
    for start in range(0, BLOCK, CHUNK):
        slot = start + tl.arange(0, CHUNK)
        gate = tl.load(gates + first_gate + skipped + slot, mask=skipped + slot < size, other=n_gates)
        tl.store(sorted_ids + block * BLOCK + slot, gate, mask=(slot < BLOCK) & (block * BLOCK + slot < length))
    name = owner
    if names is not None:
        name = tl.load(names + owner, mask=owner < E, other=0).to(tl.int32)
    tl.store(expert_ids + block, tl.where(owner < E, name, -1), mask=block * BLOCK < length)
    tl.store(padded_length, tl.sum(blocks, 0) * BLOCK, mask=block == 0)
