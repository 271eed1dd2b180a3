"""The operations on a GPU: tile sizes and launches. Each function has the arguments of its twin in `reference`."""

import functools

import torch
from torch import Tensor

from .. import reference
from .._checks import MOST_GATES_OF_AN_EXPERT, check_load
from .._ops import warn_slow
from ..align import new_aligned
from ..data import BLOCK_SIZES, n_blocks, table_sizes
from ..reference import Sorted
from ..sort import new_sorted
from .launch import launch
from .triton import permute as triton_permute
from .triton import select as triton_select
from .triton import sort as triton_sort

# A token's logits, and its gates, must fit a program's registers.
MOST_EXPERTS, MOST_SLOTS = 2048, 128
_TILE_GATES, _TILE_LOGITS = 128, 8192
_ENOUGH_BLOCKS, _MOST_TILES = 1024, 16  # once the GPU is full, longer blocks leave fewer counts to scan
_WARPS, _ALONE_WARPS = 4, 8
_SCAN_EXPERTS = 4  # per program: 16 bytes of each row of counts
_FEW_EXPERTS = 32  # up to which a large batch gains from sorting each tile before it is stored
_CHUNK = 1024  # columns of a row per program: 16 bytes a thread

_GIVEN, _MAP_ENTRIES = triton_select.GIVEN.value, triton_sort.MAP_ENTRIES.value
_SUMMED_COUNTS = triton_sort.SUMMED_COUNTS.value


def _power_of_two(n: int) -> int:
    return 1 << (n - 1).bit_length()


def _covers(experts: int, k: int) -> bool:
    if experts > MOST_EXPERTS or k > MOST_SLOTS:
        warn_slow(f"the kernels take up to {MOST_EXPERTS} experts and k={MOST_SLOTS}: {experts} and k={k} use PyTorch")
        return False
    return True


def _dense(*tensors: Tensor | None) -> tuple[Tensor | None, ...]:
    return tuple([t if t is None else t.contiguous() for t in tensors])


@functools.cache
def _tiling(experts: int, k: int) -> tuple[int, int, int, int, int]:
    """E, K, E_PAD, K_PAD and TOKENS. None depends on the number of tokens, so that batch sizes share builds."""
    wide, slots = max(_power_of_two(experts), 32), _power_of_two(k)
    return experts, k, wide, slots, max(min(_TILE_GATES // slots, _TILE_LOGITS // wide), 1)


def _table_jobs(length: int) -> int:
    return 4 * max(-(-length // _MAP_ENTRIES), 1)


def topk(
    x: Tensor, given: Tensor | None, limit: Tensor | None, n_rows: int, k: int, weighting: int
) -> tuple[Tensor, Tensor, Tensor]:
    tokens, experts = x.shape
    if not _covers(experts, k):
        return reference.topk(x, given, limit, n_rows, k, weighting)
    tiling, words = _tiling(experts, k), x.new_empty(tokens, (experts + 31) // 32, dtype=torch.int32)
    out = x.new_empty(tokens, k), x.new_empty(tokens, k, dtype=torch.int16), words
    tensors = *_dense(x, given, limit), *out
    launch(triton_select.topk_kernel, -(-tokens // tiling[4]), tensors, (tokens, n_rows), (*tiling, weighting), _WARPS)
    return out


def _sort(source: tuple[Tensor | None, ...], like: Tensor, n_rows: int, experts: int, k: int, weighting: int) -> Sorted:
    """`source` is the first four arguments of `tile_gates`, and `like` has a row per token and the weights' dtype."""
    tokens, tiling = like.shape[0], _tiling(experts, k)
    out, length = new_sorted(like, tokens * k, experts), n_blocks(tokens * k, experts, BLOCK_SIZES[0])
    routed = *tiling, 0 if source[2] is None else source[2].shape[0], weighting
    wide, n_tiles, jobs = tiling[2], -(-tokens // tiling[4]), _table_jobs(length)
    if n_tiles <= 1:
        launch(triton_sort.alone_kernel, 1 + jobs, (*source, *out), (tokens, n_rows, length), routed, _ALONE_WARPS)
        return out
    tiles = min(-(-n_tiles // _ENOUGH_BLOCKS), _MOST_TILES)
    blocks = -(-n_tiles // tiles)
    scratch = out[1].new_empty((blocks + 1) * wide + tokens * k)
    launch(triton_sort.rank_kernel, blocks, (*source, scratch, out[2]), (tokens, n_rows, tiles), routed, _WARPS)
    if scanned := blocks * wide > _SUMMED_COUNTS:
        shape = wide, 256 if blocks <= 256 else 1024, _SCAN_EXPERTS
        launch(triton_sort.scan_kernel, wide // _SCAN_EXPERTS, (scratch,), (blocks,), shape, _WARPS)
    numbers = tokens * k, tiles * tiling[4] * k, blocks, length
    constants = experts, wide, _TILE_GATES, scanned, tiles > 1 and wide <= _FEW_EXPERTS
    launch(triton_sort.place_kernel, blocks + jobs, (scratch, *out), numbers, constants, _WARPS)
    return out


def _checked(out: Sorted, experts: int) -> Sorted:
    if out[1].shape[0] > MOST_GATES_OF_AN_EXPERT:  # so that no smaller call pays even for the slice
        check_load(out[3][:experts], out[1].shape[0])
    return out


def route(x: Tensor, given: Tensor | None, limit: Tensor | None, n_rows: int, k: int, weighting: int) -> Sorted:
    experts = x.shape[1]
    if not _covers(experts, k):
        return reference.route(x, given, limit, n_rows, k, weighting)
    return _checked(_sort(_dense(x, given, None, limit), x, n_rows, experts, k, weighting), experts)


def sort(
    weights: Tensor, ids: Tensor, expert_map: Tensor | None, limit: Tensor | None, n_rows: int, n_experts: int
) -> Sorted:
    if not _covers(n_experts, ids.shape[1]):
        return reference.sort(weights, ids, expert_map, limit, n_rows, n_experts)
    return _checked(
        _sort(_dense(weights, ids, expert_map, limit), weights, n_rows, n_experts, ids.shape[1], _GIVEN), n_experts
    )


def expt_data(hist: Tensor, n_gates: int) -> Tensor:
    experts = hist.shape[0]
    if not _covers(experts, 1):
        return reference.expt_data(hist, n_gates)
    check_load(hist, n_gates)
    sizes, wide = table_sizes(n_gates, experts), _tiling(experts, 1)[2]
    tables = hist.new_empty(sum(sizes), dtype=torch.int32)
    launch(
        triton_sort.tables_kernel,
        _table_jobs(sizes[-1]),
        (hist.contiguous(), tables),
        (sizes[-1],),
        (experts, wide),
        _WARPS,
    )
    return tables


def align(
    ids: Tensor, expert_map: Tensor | None, n_experts: int, block: int, length: int, map_first: bool
) -> tuple[Tensor, Tensor, Tensor]:
    tokens, k = ids.shape
    if not _covers(n_experts, k):
        return reference.align(ids, expert_map, n_experts, block, length, map_first)
    # The ids stand in for weights, which nobody reads.
    _, gates, _, tables = _sort(
        _dense(ids, ids, expert_map if map_first else None, None), ids, tokens, n_experts, k, _GIVEN
    )
    out = new_aligned(ids, expert_map, n_experts, block, length, map_first)
    tensors = gates, tables, *_dense(None if map_first else expert_map), *out
    constants = n_experts, _tiling(n_experts, k)[2], block, min(_power_of_two(block), 256)
    launch(
        triton_sort.align_kernel,
        max(len(out[1]), 1),
        tensors,
        (tokens * k, length),
        constants,
        1 if n_experts <= 256 else 4,
    )
    return out


def compact(values: Tensor, ids: Tensor, words: Tensor, sentinel: int) -> tuple[Tensor, Tensor]:
    tokens, k = ids.shape
    if not k or not _covers(1, k):
        return reference.compact(values, ids, words, sentinel)
    out, slots = (values.new_empty(tokens, k), ids.new_empty(tokens, k)), _power_of_two(k)
    constants = k, slots, _TILE_GATES // slots, words.shape[1]
    launch(
        triton_select.compact_kernel,
        -(-tokens // constants[2]),
        (*_dense(values, ids, words), *out),
        (tokens, sentinel),
        constants,
        _WARPS,
    )
    return out


def select(
    logits: Tensor,
    bias: Tensor | None,
    k: int,
    sigmoid: bool,
    n_group: int,
    topk_group: int,
    renormalize: bool,
    scale: float,
) -> tuple[Tensor, Tensor]:
    tokens, experts = logits.shape
    if n_group > MOST_SLOTS:  # groups are ranked pair by pair
        warn_slow(f"the kernel takes up to {MOST_SLOTS} groups: {n_group} use PyTorch")
    if n_group > MOST_SLOTS or not _covers(experts, k):
        return reference.select(logits, bias, k, sigmoid, n_group, topk_group, renormalize, scale)
    groups, size = _power_of_two(n_group), _power_of_two(experts // n_group)
    step = max(1024 // (groups * max(size, groups)), 1)
    out = logits.new_empty(tokens, k, dtype=torch.float32), logits.new_empty(tokens, k, dtype=torch.int32)
    constants = experts, k, _power_of_two(k), step, n_group, groups, size, topk_group, sigmoid, renormalize
    launch(
        triton_select.router_kernel,
        -(-tokens // step),
        (*_dense(logits, bias), *out),
        (tokens, float(scale)),
        constants,
        _WARPS,
    )
    return out


def _move(
    kernel: object, programs: int, tensors: tuple[Tensor | None, ...], out: Tensor, n_gates: int, k: int, width: int
) -> Tensor:
    launch(
        kernel,
        programs,
        (*_dense(*tensors), out),
        (n_gates,),
        (k, width, min(_power_of_two(max(width, 1)), _CHUNK)),
        _WARPS,
    )
    return out


def dispatch(x: Tensor, scale: Tensor | None, gates: Tensor, positions: Tensor, k: int) -> Tensor:
    tokens, width = x.shape
    programs, out = tokens * -(-width // _CHUNK), x.new_empty(tokens * k, width)
    return _move(triton_permute.dispatch_kernel, programs, (x, scale, gates, positions), out, tokens * k, k, width)


def combine(y: Tensor, scale: Tensor | None, gates: Tensor, positions: Tensor, k: int) -> Tensor:
    n_gates, width = y.shape
    programs, out = n_gates // k * -(-width // _CHUNK), y.new_empty(n_gates // k, width)
    return _move(triton_permute.combine_kernel, programs, (y, scale, positions), out, n_gates, k, width)


def row_products(x: Tensor, y: Tensor, gates: Tensor, k: int) -> Tensor:
    n_gates, width = y.shape
    out = y.new_empty(n_gates, dtype=torch.float32)
    return _move(triton_permute.row_products_kernel, n_gates, (x, y, gates), out, n_gates, k, width)
