"""vLLM's layout of sorted gates."""

from torch import Tensor

from ._checks import INTEGERS, MOST_EXPERTS, MOST_GATES, check_shaped, check_tensor
from ._ops import OPS
from ._runtime.checks import check_int
from .data import new_aligned

_align = OPS.define(
    "align",
    "(Tensor ids, Tensor? expert_map, int n_experts, int block, SymInt length, bool map_first)"
    " -> (Tensor, Tensor, Tensor)",
    new_aligned,
)


def moe_align_block_size(
    topk_ids: Tensor,
    block_size: int,
    num_experts: int,
    expert_map: Tensor | None = None,
    pad_sorted_ids: bool = False,
    ignore_invalid_experts: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """Sorts the gates of ids [T, k] by expert, padding each expert's run to whole blocks. Ids out of range are dropped.

    Args:
        num_experts: The global count.
        expert_map: [num_experts], from a global id to a local one or -1. It renames the blocks' experts.
        pad_sorted_ids: Round the length of `sorted_ids` up to whole blocks.
        ignore_invalid_experts: Apply the map before the sort, so that other ranks' gates take no room.

    Returns:
        int32 `sorted_ids` (flat gate ids, ascending within a run, and T * k as padding), `expert_ids` (one per block,
        -1 if unused), and `num_tokens_post_pad` [1], the length of all the runs.
    """
    check_tensor("topk_ids", topk_ids, 2, INTEGERS)
    check_int("k (the width of topk_ids)", topk_ids.shape[1], 1)
    block, experts = check_int("block_size", block_size, 1), check_int("num_experts", num_experts, 1, MOST_EXPERTS)
    if expert_map is not None:
        check_shaped("expert_map", expert_map, (experts,), INTEGERS, topk_ids)
    gates = topk_ids.numel()
    length = gates + experts * (block - 1)
    length += -length % block if pad_sorted_ids else 0
    length = min(length, gates * block) if gates < experts else length
    check_int("the padded length that topk_ids and block_size give", length, 0, MOST_GATES)
    return _align(topk_ids, expert_map, experts, block, length, bool(ignore_invalid_experts))
