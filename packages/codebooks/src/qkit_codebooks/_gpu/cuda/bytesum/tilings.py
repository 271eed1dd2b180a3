"""How a product's work is shared out. The costs here were fitted to times on an H100 and an H200."""

import math
from typing import NamedTuple

from ...._runtime.cards import Card
from ....code import Code

_MOST_SPLITS = 8  # the largest cluster that every card with clusters allows
_BAND_HEIGHTS = 8, 16, 32, 48, 64, 96, 128, 192, 256


class Sizes(NamedTuple):
    """Of a call. A tile is a run of 128 outputs, and a dense layer has no `experts`."""

    rows: int
    inputs: int
    tiles: int
    matrices: int
    experts: int

    @property
    def grouped(self) -> bool:
        return self.experts > 0

    @property
    def runs(self) -> int:
        return -(-self.inputs // 128)

    def few_rows_and_blocks(self) -> tuple[int, int]:
        """For `few_rows.cu`: the rows of a block, and the blocks of a split."""
        return (1, self.tiles * self.rows) if self.grouped else (1 << (self.rows - 1).bit_length(), self.tiles)

    def most_bands(self, height: int) -> int:
        """That any counts can make."""
        return (self.rows + min(max(self.experts, 1), self.rows) * (height - 1)) // height

    def likely_bands(self, height: int) -> int:
        """With a router that favours no expert, few get much more than their share."""
        if not self.grouped:
            return self.most_bands(height)
        share = self.rows / self.experts
        return self.experts * math.ceil((share + 2.5 * share**0.5) / height)


class Few(NamedTuple):
    """A tiling of `few_rows.cu`.

    Attributes:
        ahead: The strips that a warp has on their way.
        clusters: Whether the splits meet in a cluster, and not in a launch of their own.
    """

    warps: int
    splits: int
    ahead: int
    clusters: bool

    def shared_bytes(self, code: Code, rows: int) -> tuple[int, int]:
        """For the block, and for each warp."""
        columns = max(8 * (128 // code.V + 4), 544)
        return 544 * rows * (_MOST_SPLITS if self.clusters else 1), int(256 * code.K) * self.ahead + rows * columns


class Many(NamedTuple):
    """A tiling of `many_rows.cu`, which names these. `blocks` share a processor."""

    tokens: int
    splits: int
    blocks: int
    span: int
    integers: bool
    wgmma: bool
    clusters: bool

    def stage_bytes(self, code: Code) -> int:
        return self.span * ((128 * self.tokens << self.integers) + int(1024 * code.K))

    def stages(self, code: Code, card: Card) -> int:
        """As many as fit and are of use. The kernel needs three."""
        return min((card.shared_bytes // self.blocks - 2048 - 16 * self.tokens) // self.stage_bytes(code), 6)


def few_tiling(code: Code, sizes: Sizes, card: Card) -> Few:
    rows, blocks = sizes.few_rows_and_blocks()

    def cost(tiling: Few) -> float:
        """Of the busiest processor, in the time that one of its four schedulers gives a run."""
        warps, splits, *_ = tiling
        of_block, of_warp = tiling.shared_bytes(code, rows)
        if not (room := min((card.shared_bytes + 1024) // (of_block + warps * of_warp + 1024), 16 // warps)):
            return math.inf
        # A cluster lies within one group of processors, so large ones leave some unused.
        crowd = math.ceil(blocks * splits / (card.processors * (0.85 if tiling.clusters and splits > 2 else 1)))
        runs, waves = -(-sizes.runs // splits), -(-crowd // room)
        busy, waiting = crowd * -(-runs // 4), 2 * waves * -(-runs // warps)
        meeting = 0 if splits == 1 else 0.5 if tiling.clusters else 3
        return max(busy, waiting) + waves / 4 + meeting + splits / 100 - warps / 1000 + (tiling.ahead < 4) * 0.5

    tilings = [
        Few(min(warps, sizes.runs), splits, ahead, card.clusters)
        for warps in ((4, 8) if sizes.grouped else (4, 8, 16))
        for splits in range(1, 2 if sizes.grouped and not card.clusters else _MOST_SPLITS + 1)
        for ahead in (4, 2)
        if splits == 1 or warps * splits <= sizes.runs + 2
    ]
    return min(tilings, key=cost)


def many_tiling(code: Code, sizes: Sizes, card: Card) -> Many:
    def cost(height: int) -> float:
        """Decoding costs as much as 48 rows of the product. Splits fill a card that the blocks would not."""
        waves = sizes.tiles * sizes.likely_bands(height) / card.processors
        return (height + 48) * (math.ceil(waves) if waves > 0.5 else waves)

    tokens = min((height for height in _BAND_HEIGHTS if height <= 64 or card.is_hopper), key=cost)
    grid, integers = sizes.tiles * sizes.likely_bands(tokens), code.V == 2 and tokens <= (32 if card.is_hopper else 16)
    most_splits = 1 if sizes.grouped else max(min(sizes.runs // 4, _MOST_SPLITS), 1)
    alone = min(max(card.processors // grid, 1), most_splits)
    # One block on a processor is enough, if such blocks leave few processors idle.
    wanted = 2 if 0.5 < grid * alone / card.processors < 0.7 else -(-grid // card.processors)
    for blocks in range(min(wanted, 3 if tokens <= 16 else 2 if tokens <= 128 else 1), 0, -1):
        splits = min(max(blocks * card.processors // grid, 1), most_splits)
        clusters = card.clusters and splits == 2 and tokens > 32  # larger ones would not all fit the card at once
        for span in (2,) if integers else (2, 1):
            tiling = Many(tokens, splits, blocks, span, integers, card.is_hopper, clusters)
            if tiling.stages(code, card) >= 3:
                return tiling
    raise AssertionError("one block of the shortest span fits every card")
