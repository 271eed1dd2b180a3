"""A stable counting sort of gates by expert, with no atomics.

A tile is as many tokens as a program holds at once, and a block is one or more tiles. A gate's position is the sum of
three counts: the gates of lower experts, its own expert's in earlier blocks, and its rank, which is those earlier in
its own block. The launches depend on the size:

    one tile      `alone_kernel`
    a few blocks  `rank_kernel`, then `place_kernel`, whose programs each add up the blocks' counts
    any number    `scan_kernel` between those two adds them up once, which keeps the work linear
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ... import reference
from ..._checks import MOST_GATES_OF_AN_EXPERT, check_load
from ..._runtime.triton_launch import power_of_two, relaunch, wait_for_earlier_kernels
from ...data import BLOCK_SIZES, Sorted, n_blocks, new_aligned, new_sorted, table_sizes
from .select import GIVEN, TILE_GATES, WARPS, contiguous, covers, tile_gates, tiling_for

SUMMED_COUNTS = tl.constexpr(8192)  # the most that a program adds up for itself
MAP_ENTRIES = tl.constexpr(256)  # of block_pid_map, per program


@triton.jit
def _ones(word):
    """Counts bits, in the form that the compiler turns into one instruction."""
    word -= (word >> 1) & 0x55555555
    word = (word & 0x33333333) + ((word >> 2) & 0x33333333)
    return ((((word + (word >> 4)) & 0x0F0F0F0F) * 0x01010101) >> 24).to(tl.int32)


@triton.jit
def _matches(planes, wanted):
    """[len(wanted), words]: a bit for each gate whose id, sliced into planes [words, bits], is the wanted one."""
    spread = (wanted[:, None] << (31 - tl.arange(0, planes.shape[1]))[None, :]) >> 31  # each bit fills a word
    same = ~(planes[None, :, :] ^ spread[:, None, :])
    for _ in tl.static_range(4):  # the interpreter would take minutes over a `tl.reduce`
        if same.shape[2] > 1:
            even, odd = tl.split(tl.reshape(same, (same.shape[0], same.shape[1], same.shape[2] // 2, 2)))
            same = even & odd
    return tl.reshape(same, (same.shape[0], same.shape[1])).to(tl.uint32)


@triton.jit
def _ranks_and_counts(ids, E_PAD: tl.constexpr):
    """For a tile's flat ids: how many equal ones come before each, and how many name each expert.

    With the ids sliced into bit planes, one instruction compares 32 gates. The top plane tells dropped gates, whose id
    is -1, from every expert. Triton 3.6 miscounts with `tl.histogram`, and with a plain sum over `rows`, on a GPU.
    """
    LANES: tl.constexpr = min(ids.shape[0], 32)
    WORDS: tl.constexpr = ids.shape[0] // LANES
    rows, bit = tl.reshape(ids, (WORDS, LANES))[:, None, :], tl.arange(0, 8 if E_PAD < 256 else 16)[None, :, None]
    planes = tl.sum(((rows >> bit) & 1) << tl.arange(0, LANES)[None, None, :], 2)
    lead = tl.arange(0, ids.shape[0])[:, None] - LANES * tl.arange(0, WORDS)[None, :]
    earlier = tl.where(lead >= LANES, -1, (1 << tl.minimum(tl.maximum(lead, 0), LANES - 1)) - 1).to(tl.uint32)
    ranks = tl.sum(_ones(_matches(planes, ids) & earlier), 1)
    return ranks, tl.sum(_ones(_matches(planes, tl.arange(0, E_PAD)) & ((1 << LANES) - 1)), 1)


@triton.jit
def _flat_gates(tile, tokens, K: tl.constexpr, K_PAD: tl.constexpr, TOKENS: tl.constexpr):
    """The flat id of each of a tile's padded slots, and whether it exists."""
    local = tl.arange(0, TOKENS * K_PAD)
    row = tile * TOKENS + local // K_PAD
    return row * K + local % K_PAD, (row < tokens) & (local % K_PAD < K)


@triton.jit
def _place(gate_scal, gates, positions, gate, inside, weights, ids, ranks, starts, n_live, GROUPED: tl.constexpr):
    live, position = ids >= 0, tl.gather(starts, tl.maximum(ids, 0), 0) + ranks
    tl.store(positions + gate, tl.where(live, position, -1), mask=inside)
    # No gate lands after the last live position, so the tile that owns those flat ids can fill them.
    unused = inside & (gate >= n_live)
    tl.store(gates + gate, -1, mask=unused)
    tl.store(gate_scal + gate, 0.0, mask=unused)
    if GROUPED:  # L2 takes scattered stores slowly, and with few experts sorting makes runs of them
        local = tl.arange(0, ids.shape[0])
        order = tl.sort((ids << 16) | local)
        live, gate = order >= 0, gate - local + (order & 0xFFFF)
        position, weights = tl.gather(position, order & 0xFFFF, 0), tl.gather(weights, order & 0xFFFF, 0)
    tl.store(gates + position, gate, mask=live)
    tl.store(gate_scal + position, weights, mask=live)


@triton.jit
def _write_tables(tables, hist, job, length, E: tl.constexpr, E_PAD: tl.constexpr):
    """Job 4 * c + i writes chunk c of the map for blocks of 16 << i; the first jobs write the short tables too."""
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
    entry, total = job // 4 * MAP_ENTRIES + tl.arange(0, MAP_ENTRIES), tl.sum(blocks, 0)
    owner, first = tl.zeros((MAP_ENTRIES,), tl.int32), tl.zeros((MAP_ENTRIES,), tl.int32)
    if job // 4 * MAP_ENTRIES < total:
        for step in tl.static_range(1, 12):  # a binary search for the first expert that ends after the entry
            if E_PAD >> step:
                end = tl.gather(ends, owner + ((E_PAD >> step) - 1), 0)
                owner, first = (
                    tl.where(end <= entry, owner + (E_PAD >> step), owner),
                    tl.where(end <= entry, end, first),
                )
    value = tl.where(entry < total, ((entry - first) << 16) + owner, -1)
    tl.store(tables + E + 5 * (E + 1) + i * length + entry, value, mask=entry < length)


@triton.jit(do_not_specialize=["length"])
def tables_kernel(hist, tables, length, E: tl.constexpr, E_PAD: tl.constexpr, PDL: tl.constexpr):
    wait_for_earlier_kernels(PDL)
    expert = tl.arange(0, E_PAD)
    _write_tables(
        tables, tl.load(hist + expert, mask=expert < E, other=0).to(tl.int32), tl.program_id(0), length, E, E_PAD
    )


@triton.jit(do_not_specialize=["tokens", "n_rows", "length"])
def alone_kernel(
    x, given, expert_map, limit, gate_scal, gates, positions, tables, tokens, n_rows, length,
    E: tl.constexpr, K: tl.constexpr, E_PAD: tl.constexpr, K_PAD: tl.constexpr, TOKENS: tl.constexpr,
    MAPPED: tl.constexpr, WEIGHTING: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Every program routes the one tile. The first places its gates, and the others write the tables."""
    wait_for_earlier_kernels(PDL)
    rows = tl.arange(0, TOKENS)[:, None]
    weights, ids = tile_gates(x, given, expert_map, limit, n_rows, rows, E, K, E_PAD, K_PAD, MAPPED, WEIGHTING)
    weights, ids = tl.reshape(weights, (TOKENS * K_PAD,)), tl.reshape(ids, (TOKENS * K_PAD,))
    ranks, hist = _ranks_and_counts(ids, E_PAD)
    if tl.program_id(0) > 0:
        _write_tables(tables, hist, tl.program_id(0) - 1, length, E, E_PAD)
    else:
        gate, inside = _flat_gates(0, tokens, K, K_PAD, TOKENS)
        starts = tl.cumsum(hist, 0) - hist
        _place(gate_scal, gates, positions, gate, inside, weights, ids, ranks, starts, tl.sum(hist, 0), False)


@triton.jit(do_not_specialize=["tokens", "n_rows", "tiles"])
def rank_kernel(
    x, given, expert_map, limit, scratch, positions, tokens, n_rows, tiles,
    E: tl.constexpr, K: tl.constexpr, E_PAD: tl.constexpr, K_PAD: tl.constexpr, TOKENS: tl.constexpr,
    MAPPED: tl.constexpr, WEIGHTING: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Routes a block of `tiles` tiles, and leaves each gate's (rank << 16) + id in `positions`, or -1.

    `scratch` gets a row of counts for each block, has one spare for the totals, and ends with the float32 weights.
    """
    wait_for_earlier_kernels(PDL)
    block, counts = tl.program_id(0), tl.zeros((E_PAD,), tl.int32)
    weights_out = scratch + (tl.num_programs(0) + 1).to(tl.int64) * E_PAD
    for tile in range(block * tiles, (block + 1) * tiles):
        rows = tile * TOKENS + tl.arange(0, TOKENS)[:, None]
        weights, ids = tile_gates(x, given, expert_map, limit, n_rows, rows, E, K, E_PAD, K_PAD, MAPPED, WEIGHTING)
        weights, ids = tl.reshape(weights, (TOKENS * K_PAD,)), tl.reshape(ids, (TOKENS * K_PAD,))
        ranks, local = _ranks_and_counts(ids, E_PAD)
        ranks += tl.gather(counts, tl.maximum(ids, 0), 0)
        counts += local
        gate, inside = _flat_gates(tile, tokens, K, K_PAD, TOKENS)
        tl.store(positions + gate, (ranks << 16) | ids, mask=inside)
        tl.store(weights_out + gate, weights.to(tl.int32, bitcast=True), mask=inside)
    tl.store(scratch + block.to(tl.int64) * E_PAD + tl.arange(0, E_PAD), counts)


@triton.jit(do_not_specialize=["blocks"])
def scan_kernel(
    counts, blocks, E_PAD: tl.constexpr, SCAN_BLOCKS: tl.constexpr, SCAN_EXPERTS: tl.constexpr, PDL: tl.constexpr
):
    """Replaces each block's counts by the sums over earlier blocks, and puts the totals in the spare row."""
    wait_for_earlier_kernels(PDL)
    counts += tl.program_id(0) * SCAN_EXPERTS + tl.arange(0, SCAN_EXPERTS)[None, :]
    total = tl.zeros((1, SCAN_EXPERTS), tl.int32)
    for start in range(0, blocks, SCAN_BLOCKS):
        block = start + tl.arange(0, SCAN_BLOCKS)[:, None]
        place = counts + block.to(tl.int64) * E_PAD
        local = tl.load(place, mask=block < blocks, other=0)
        tl.store(place, total + tl.cumsum(local, 0) - local, mask=block < blocks)
        total += tl.sum(local, 0, keep_dims=True)
    tl.store(counts + blocks.to(tl.int64) * E_PAD, total)


@triton.jit(do_not_specialize=["n_gates", "size", "blocks", "length"])
def place_kernel(
    scratch, gate_scal, gates, positions, tables, n_gates, size, blocks, length,
    E: tl.constexpr, E_PAD: tl.constexpr, STEP: tl.constexpr, SCANNED: tl.constexpr, GROUPED: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    """The first `blocks` programs each place a block's `size` gates; the others write the tables."""
    wait_for_earlier_kernels(PDL)
    block, expert = tl.minimum(tl.program_id(0), blocks - 1), tl.arange(0, E_PAD)
    totals = scratch + blocks.to(tl.int64) * E_PAD
    if SCANNED:
        hist, earlier = tl.load(totals + expert), tl.load(scratch + block.to(tl.int64) * E_PAD + expert)
    else:
        other = tl.arange(0, SUMMED_COUNTS // E_PAD)[:, None]
        every = tl.load(scratch + other * E_PAD + expert[None, :], mask=other < blocks, other=0)
        hist, earlier = tl.sum(every, 0), tl.sum(tl.where(other < block, every, 0), 0)

    if tl.program_id(0) >= blocks:
        _write_tables(tables, hist, tl.program_id(0) - blocks, length, E, E_PAD)
    else:
        starts, n_live = tl.cumsum(hist, 0) - hist + earlier, tl.sum(hist, 0)
        end = block * size + tl.minimum(size, n_gates - block * size)
        for start in range(block * size, end, STEP):
            gate = start + tl.arange(0, STEP)
            inside = gate < end
            ranked = tl.load(positions + gate, mask=inside, other=-1)
            weights = tl.load(totals + E_PAD + gate, mask=inside).to(tl.float32, bitcast=True)
            ids = ranked.to(tl.int16).to(tl.int32)
            tl.debug_barrier()  # several threads may read an entry of `positions` that one of them now overwrites
            _place(gate_scal, gates, positions, gate, inside, weights, ids, ranked >> 16, starts, n_live, GROUPED)


@triton.jit(do_not_specialize=["n_gates", "length"])
def align_kernel(
    gates, hist, names, sorted_ids, expert_ids, padded_length, n_gates, length,
    E: tl.constexpr, E_PAD: tl.constexpr, BLOCK: tl.constexpr, CHUNK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Writes one block of vLLM's layout from the sorted gates."""
    wait_for_earlier_kernels(PDL)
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


_ENOUGH_BLOCKS, _MOST_TILES = 1024, 16  # once the GPU is full, longer blocks leave fewer counts to scan
_ALONE_WARPS = 8
_SCAN_EXPERTS = 4  # per program: 16 bytes of each row of counts
_FEW_EXPERTS = 32  # up to which a large batch gains from sorting each tile before it is stored


def _table_jobs(length: int) -> int:
    return 4 * max(-(-length // MAP_ENTRIES.value), 1)


def _sort(source: tuple[Tensor | None, ...], like: Tensor, n_rows: int, experts: int, k: int, weighting: int) -> Sorted:
    """`source` is the first four arguments of `tile_gates`, and `like` has a row per token and the weights' dtype."""
    tokens, tiling = like.shape[0], tiling_for(experts, k)
    out, length = new_sorted(like, tokens * k, experts), n_blocks(tokens * k, experts, BLOCK_SIZES[0])
    routed = *tiling, 0 if source[2] is None else source[2].shape[0], weighting
    wide, n_tiles, jobs = tiling[2], -(-tokens // tiling[4]), _table_jobs(length)
    if n_tiles <= 1:
        relaunch(alone_kernel, 1 + jobs, (*source, *out), (tokens, n_rows, length), routed, _ALONE_WARPS)
        return out
    tiles = min(-(-n_tiles // _ENOUGH_BLOCKS), _MOST_TILES)
    blocks = -(-n_tiles // tiles)
    scratch = out[1].new_empty((blocks + 1) * wide + tokens * k)
    relaunch(rank_kernel, blocks, (*source, scratch, out[2]), (tokens, n_rows, tiles), routed, WARPS)
    if scanned := blocks * wide > SUMMED_COUNTS.value:
        shape = wide, 256 if blocks <= 256 else 1024, _SCAN_EXPERTS
        relaunch(scan_kernel, wide // _SCAN_EXPERTS, (scratch,), (blocks,), shape, WARPS)
    numbers = tokens * k, tiles * tiling[4] * k, blocks, length
    constants = experts, wide, TILE_GATES, scanned, tiles > 1 and wide <= _FEW_EXPERTS
    relaunch(place_kernel, blocks + jobs, (scratch, *out), numbers, constants, WARPS)
    return out


def _checked(out: Sorted, experts: int) -> Sorted:
    if out[1].shape[0] > MOST_GATES_OF_AN_EXPERT:  # so that no smaller call pays even for the slice
        check_load(out[3][:experts], out[1].shape[0])
    return out


def route(x: Tensor, given: Tensor | None, limit: Tensor | None, n_rows: int, k: int, weighting: int) -> Sorted:
    experts = x.shape[1]
    if not covers(experts, k):
        return reference.route(x, given, limit, n_rows, k, weighting)
    return _checked(_sort(contiguous(x, given, None, limit), x, n_rows, experts, k, weighting), experts)


def sort(
    weights: Tensor, ids: Tensor, expert_map: Tensor | None, limit: Tensor | None, n_rows: int, n_experts: int
) -> Sorted:
    if not covers(n_experts, ids.shape[1]):
        return reference.sort(weights, ids, expert_map, limit, n_rows, n_experts)
    return _checked(
        _sort(contiguous(weights, ids, expert_map, limit), weights, n_rows, n_experts, ids.shape[1], GIVEN.value),
        n_experts,
    )


def expt_data(hist: Tensor, n_gates: int) -> Tensor:
    experts = hist.shape[0]
    if not covers(experts, 1):
        return reference.expt_data(hist, n_gates)
    check_load(hist, n_gates)
    sizes, wide = table_sizes(n_gates, experts), tiling_for(experts, 1)[2]
    tables = hist.new_empty(sum(sizes), dtype=torch.int32)
    relaunch(tables_kernel, _table_jobs(sizes[-1]), (hist.contiguous(), tables), (sizes[-1],), (experts, wide), WARPS)
    return tables


def align(
    ids: Tensor, expert_map: Tensor | None, n_experts: int, block: int, length: int, map_first: bool
) -> tuple[Tensor, Tensor, Tensor]:
    tokens, k = ids.shape
    if not covers(n_experts, k):
        return reference.align(ids, expert_map, n_experts, block, length, map_first)
    # The ids stand in for weights, which nobody reads.
    _, gates, _, tables = _sort(
        contiguous(ids, ids, expert_map if map_first else None, None), ids, tokens, n_experts, k, GIVEN.value
    )
    out = new_aligned(ids, expert_map, n_experts, block, length, map_first)
    tensors = gates, tables, *contiguous(None if map_first else expert_map), *out
    constants = n_experts, tiling_for(n_experts, k)[2], block, min(power_of_two(block), 256)
    relaunch(align_kernel, max(len(out[1]), 1), tensors, (tokens * k, length), constants, 1 if n_experts <= 256 else 4)
    return out
