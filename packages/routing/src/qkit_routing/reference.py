"""Every operation in plain, vectorised PyTorch. These define the results, serve the CPU, and check no arguments.

`limit` and `n_rows` say how many rows are real: the least of the two, or `n_rows` if `limit` is None.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from ._checks import check_load
from .data import BLOCK_SIZES, Sorted, n_blocks

# How a chosen logit becomes a weight: as it is, by a softmax over the chosen ones, or by a softmax over all.
PLAIN, SOFTMAX_OF_CHOSEN, SOFTMAX_OF_ALL = range(3)


def best_first(x: Tensor, k: int) -> Tensor:
    """The places of the k largest along the last axis. NaN ranks highest, -0 equals 0, and ties go to the first."""
    x = x.detach().float()
    size = x.abs().view(torch.int32).long()  # magnitudes order like their bit patterns
    rank = torch.where(x.isnan(), 2**31, torch.where(x < 0, -size, size))
    return (rank * 2**16 - torch.arange(x.shape[-1], device=x.device)).topk(k).indices


def real_rows(count: int, limit: Tensor | None, n_rows: int, device: torch.device) -> Tensor:
    """A boolean column [count, 1]."""
    row = torch.arange(count, device=device)[:, None]
    return row < n_rows if limit is None else (row < n_rows) & (row < limit.reshape(()).long())


def _live(ids: Tensor, n_experts: int, limit: Tensor | None, n_rows: int) -> Tensor:
    """The ids as int64, with -1 for every dropped gate."""
    ids = ids.long()
    return torch.where((ids >= 0) & (ids < n_experts) & real_rows(ids.shape[0], limit, n_rows, ids.device), ids, -1)


def _choose(
    x: Tensor, given: Tensor | None, limit: Tensor | None, n_rows: int, k: int, weighting: int
) -> tuple[Tensor, Tensor]:
    ids = _live(best_first(x, k).sort().values if given is None else given, x.shape[1], limit, n_rows)
    live = ids >= 0
    used = live.any(1, keepdim=True)
    scores = torch.where(used, x.float(), 0)  # so that NaN in an unused row reaches no gradient
    weights = (scores.softmax(1) if weighting == SOFTMAX_OF_ALL else scores).gather(1, ids.clamp(min=0))
    if weighting == SOFTMAX_OF_CHOSEN:
        weights = weights.masked_fill(used & ~live, -torch.inf).softmax(1)
    return torch.where(live, weights, 0).to(x.dtype), ids


def topk(
    x: Tensor, given: Tensor | None, limit: Tensor | None, n_rows: int, k: int, weighting: int
) -> tuple[Tensor, Tensor, Tensor]:
    """The weights, the int16 ids, and the int32 words of the bitmatrix."""
    weights, ids = _choose(x, given, limit, n_rows, k, weighting)
    ordered = ids.sort().values
    fresh = (ordered != F.pad(ordered, (1, 0), value=-1)[:, :-1]).long()  # each id once, and -1 never
    words = ids.new_zeros(x.shape[0], (x.shape[1] + 31) // 32).scatter_add(
        1, ordered.clamp(min=0) // 32, fresh << ordered % 32
    )
    return weights.contiguous(), ids.short().contiguous(), words.int()


def _tables(hist: Tensor, n_gates: int) -> Tensor:
    hist, experts = hist.long(), hist.shape[0]
    blocks = torch.stack([(hist + size - 1) // size for size in (1, *BLOCK_SIZES)])
    starts = F.pad(blocks.cumsum(1), (1, 0))
    block = torch.arange(n_blocks(n_gates, experts, BLOCK_SIZES[0]), device=hist.device).repeat(len(BLOCK_SIZES), 1)
    owner = torch.searchsorted(starts[1:], block, right=True) - 1
    maps = torch.where(owner < experts, ((block - starts[1:].gather(1, owner)) << 16) + owner, -1)
    return torch.cat([hist, starts.flatten(), maps.flatten()]).int()


def expt_data(hist: Tensor, n_gates: int) -> Tensor:
    """The fields of an ExptData, one after another."""
    check_load(hist, n_gates)
    return _tables(hist, n_gates)


def _order(ids: Tensor, n_experts: int) -> tuple[Tensor, Tensor, Tensor]:
    flat = ids.flatten()
    key = torch.where(flat < 0, n_experts, flat)
    experts, gates = key.int().sort(stable=True)
    positions = torch.empty_like(gates).scatter(0, gates, torch.arange(flat.shape[0], device=flat.device))
    hist = key.new_zeros(n_experts + 1).scatter_add(0, key, torch.ones_like(key))[:-1]
    return torch.where(experts < n_experts, gates, -1).int(), torch.where(flat < 0, -1, positions).int(), hist


def _local(ids: Tensor, expert_map: Tensor | None, limit: Tensor | None, n_rows: int, n_experts: int) -> Tensor:
    if expert_map is not None:
        ids = F.pad(expert_map.long(), (0, 1), value=-1)[_live(ids, expert_map.shape[0], limit, n_rows)]
    return _live(ids, n_experts, limit, n_rows)


def sort(
    weights: Tensor, ids: Tensor, expert_map: Tensor | None, limit: Tensor | None, n_rows: int, n_experts: int
) -> Sorted:
    """Lists the live gates by (expert, flat id)."""
    gates, positions, hist = _order(_local(ids, expert_map, limit, n_rows, n_experts), n_experts)
    gate_scal = torch.where(gates >= 0, weights.flatten()[gates.clamp(min=0)], 0)
    return gate_scal, gates, positions, expt_data(hist, ids.numel())


def route(x: Tensor, given: Tensor | None, limit: Tensor | None, n_rows: int, k: int, weighting: int) -> Sorted:
    """`topk`, then `sort`."""
    return sort(*_choose(x, given, limit, n_rows, k, weighting), None, None, x.shape[0], x.shape[1])


def kept_slots(ids: Tensor, words: Tensor) -> Tensor:
    """Where an id's bit is set in its row of int32 words."""
    ids = _live(ids, 32 * words.shape[1], None, ids.shape[0])
    return (F.pad(words, (1, 0)).gather(1, ids // 32 + 1) >> ids % 32) & 1 == 1


def compact(values: Tensor, ids: Tensor, words: Tensor, sentinel: int) -> tuple[Tensor, Tensor]:
    """Moves each row's kept entries to its front."""
    dropped, order = (~kept_slots(ids, words)).byte().contiguous().sort(stable=True)
    dropped = dropped.bool()
    return values.gather(1, order).masked_fill(dropped, sentinel), ids.gather(1, order).masked_fill(dropped, sentinel)


def scores_of(logits: Tensor, sigmoid: bool) -> Tensor:
    return logits.float().sigmoid() if sigmoid else logits.float().softmax(1)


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
    """The float32 weights and ascending int32 ids of `select_experts`."""
    scores = scores_of(logits, sigmoid)
    choice = scores.detach() if bias is None else scores.detach() + bias.float()
    if n_group > 1:
        groups = choice.unflatten(1, (n_group, logits.shape[1] // n_group))
        worth = groups.gather(2, best_first(groups, 1 if bias is None else min(2, groups.shape[2]))).sum(2)
        kept = torch.zeros_like(worth, dtype=torch.bool).scatter(1, best_first(worth, topk_group), True)
        choice = groups.masked_fill(~kept[:, :, None], -torch.inf).flatten(1)
    ids = best_first(choice, k).sort().values
    weights = scores.gather(1, ids)
    if renormalize:
        weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
    return (weights * scale).contiguous(), ids.int().contiguous()


def align(
    ids: Tensor, expert_map: Tensor | None, n_experts: int, block: int, length: int, map_first: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """The three tensors of `moe_align_block_size`. The map applies before the sort, or else to the blocks' experts."""
    gates, _, hist = _order(_local(ids, expert_map if map_first else None, None, ids.shape[0], n_experts), n_experts)
    first_gate, first_slot = (F.pad(sizes.cumsum(0), (1, 0)) for sizes in (hist, hist + -hist % block))
    slot = torch.arange(length, device=ids.device)
    owner = torch.searchsorted(first_slot, slot, right=True) - 1
    within = slot - first_slot[owner]
    filled = within < F.pad(hist, (0, 1))[owner]
    sorted_ids = F.pad(gates, (0, 1), value=ids.numel())[torch.where(filled, first_gate[owner] + within, -1)]
    names = torch.arange(n_experts, device=ids.device) if expert_map is None or map_first else expert_map.long()
    return sorted_ids, F.pad(names, (0, 1), value=-1)[owner[::block]].int(), first_slot[-1:].int()


def _rows(x: Tensor, index: Tensor) -> Tensor:
    """x[index], with zeros where the index is out of range."""
    inside = (index >= 0) & (index < x.shape[0])
    return x.index_select(0, torch.where(inside, index, 0)).masked_fill(~inside[:, None], 0)


def dispatch(x: Tensor, scale: Tensor | None, gates: Tensor, positions: Tensor, k: int) -> Tensor:
    """Each position's token, times its scale."""
    rows = _rows(x, gates // k)
    return rows if scale is None else (rows.float() * torch.where(gates >= 0, scale.float(), 0)[:, None]).to(x.dtype)


def combine(y: Tensor, scale: Tensor | None, gates: Tensor, positions: Tensor, k: int) -> Tensor:
    """The sum of each token's rows, times their scales, in float32 and in the order of its slots."""
    total = y.new_zeros(y.shape[0] // k, y.shape[1], dtype=torch.float32)
    for slot in positions.reshape(-1, k).unbind(1):
        rows = _rows(y, slot).float()
        total = total + (rows if scale is None else rows * _rows(scale.float()[:, None], slot))
    return total.to(y.dtype)


def row_products(x: Tensor, y: Tensor, gates: Tensor, k: int) -> Tensor:
    """For each position, the float32 dot product of its row of y with its token's row of x; 0 after the last."""
    return torch.where(gates >= 0, (_rows(x, gates // k).float() * y.float()).sum(1), 0)
