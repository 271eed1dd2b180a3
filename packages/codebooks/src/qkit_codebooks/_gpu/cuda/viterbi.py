"""Plans and launches viterbi.cu."""

import functools

import torch
from torch import Tensor

from ..._runtime import cards, nvrtc
from ..._runtime.cards import Card
from ..._runtime.nvrtc import C_TYPES, Kernel, aligned

# The costs of every step are kept for the trace-back; this bounds them, at the price of idle processors.
HISTORY_BYTES = 5 << 28
_TAGGED_FROM = 14  # the costs of a shorter trellis stay in the L2 cache


@functools.lru_cache(maxsize=256)
def plan(L: int, k: int, V: int, dtype: torch.dtype, seqs: int, card: Card) -> Kernel | None:
    """The kernel for up to `seqs` sequences a block, or None for a trellis that it cannot divide among its threads."""
    overlaps, threads = 1 << (L - k), min(max(1 << L >> 6, 32), 512)
    split = max(4 * threads // overlaps, 1)
    # A thread keeps its new costs in registers until all threads have read the old ones.
    while seqs and (overlaps * seqs > 32 * threads or 4 * overlaps * seqs > card.shared_bytes):
        seqs //= 2
    if not seqs or k < 2 or V > 4 or V == 3 or overlaps < 4 or split > min(32, 1 << (k - 1)):
        return None
    cost_bytes, row_bytes = 4 * overlaps * seqs, threads * 4 * V * dtype.itemsize
    resident = min((1 << L) // (4 * threads), (card.shared_bytes - cost_bytes) // row_bytes // 4 * 4)
    defines = {"L": L, "STEP_BITS": k, "V": V, "SEQS": seqs, "THREADS": threads, "RESIDENT": resident}
    defines["TAGGED"] = int(V == 1 and k <= 4 and split == 1 and L >= _TAGGED_FROM)
    size = cost_bytes + resident * row_bytes
    return Kernel(("viterbi",), defines | {"Value": C_TYPES[dtype]}, threads, size)


def viterbi(x: Tensor, values: Tensor, L: int, k: int, overlap: Tensor | None, states: Tensor, most: int = 8) -> bool:
    """Fills `states`, or returns False if the kernel does not cover this trellis."""
    (rows, steps), V, card = states.shape, values.shape[1], cards.card_of(x.device)
    # Spread the rows over the processors first; only then let sequences share a block.
    wanted = 1 << (min((rows + card.processors - 1) // card.processors, most).bit_length() - 1)
    kernel = plan(L, k, V, values.dtype, wanted, card)
    if kernel is None:
        return False
    seqs, overlaps = kernel.defines["SEQS"], 1 << (L - k)
    per_processor = max(min(card.shared_bytes // kernel.shared_bytes, 512 // kernel.threads), 1)
    kept = overlaps // 8 if kernel.defines["TAGGED"] else overlaps  # floats for each step
    affordable = max(HISTORY_BYTES // (4 * steps * kept * seqs), 1)
    blocks = min((rows + seqs - 1) // seqs, card.processors * per_processor, affordable)

    split, quads = max(4 * kernel.threads // overlaps, 1), min(overlaps // 4, kernel.threads)
    arranged = values.view((1 << k) // split, split, -1, quads, 4 * V).permute(2, 0, 3, 1, 4)
    history = x.new_empty(blocks, steps, kept, seqs)
    nvrtc.launch(kernel, x.device, (blocks, 1), aligned(arranged), x, overlap, states, history, rows, steps)
    return True
