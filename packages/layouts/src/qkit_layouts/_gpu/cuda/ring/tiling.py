"""The choice of tiles for the ring's matmul. matmul.cu explains the names."""

import functools
import math
from typing import NamedTuple

from ...._runtime.cards import Card


class Format(NamedTuple):
    """A format's `.cu` file, and the shared memory that it takes."""

    file: str
    chunk_bytes: int  # for each feature and chunk
    feature_bytes: int = 0  # for each feature and stage
    table_bytes: int = 0


class Tiling(NamedTuple):
    tokens: int
    token_step: int  # a tile with fewer rows multiplies only the next multiple of this
    feature_teams: int
    warp_groups: int
    depth_teams: int
    stage_chunks: int
    most_stages: int = 8

    @property
    def features(self) -> int:
        return 64 * self.feature_teams * self.warp_groups

    @property
    def balanced(self) -> bool:
        """Whether memory sets the pace. Such tiles use mma.sync, and are cut to give every block the same bytes."""
        return self.token_step == 8

    @property
    def threads(self) -> int:
        return 128 * (self.feature_teams * self.depth_teams + 1)

    @property
    def consumer_registers(self) -> int:
        """What a consumer can have once the producer keeps only 56; or 0 if an even share holds its sums."""
        teams, share = self.threads // 128, 65536 // self.threads // 8 * 8
        if self.warp_groups * (self.tokens // 2 + 24) + 40 <= share:
            return 0
        return (share * teams - 56) // (teams - 1) // 8 * 8

    def takes_wgmma(self, card: Card) -> bool:
        return card.is_hopper and not self.balanced

    def slice(self, card: Card) -> int:
        """How many rows of sums cross shared memory at a time."""
        return min(self.tokens, 32 if card.is_hopper else 16)

    def stages_and_bytes(self, format: Format, planes: int, card: Card) -> tuple[int, int]:
        """As many stages as fit, and the size of `Shared` with them."""
        chunk = 128 * planes * self.tokens + format.chunk_bytes * self.features
        stage = self.stage_chunks * chunk + format.feature_bytes * self.features + 16
        sums = self.depth_teams * self.slice(card) * (64 * self.warp_groups + 4)
        fixed = 4 * self.feature_teams * (sums + self.tokens) + format.table_bytes
        stages = min((card.shared_bytes - fixed) // stage, self.most_stages)
        return stages, stages * stage + fixed

    def fitted(self, format: Format, planes: int, card: Card) -> "Tiling | None":
        """With shorter stages, if that gives enough of them. None if not even two fit."""
        stages, enough = self.stages_and_bytes(format, planes, card)[0], 3 if card.is_hopper else 2
        if stages < enough and self.stage_chunks > self.depth_teams:
            shorter = self.depth_teams * (self.stage_chunks // self.depth_teams // 2)
            return self._replace(stage_chunks=shorter).fitted(format, planes, card)
        return self if stages >= 2 else None


# Tiles for many rows, each with the µs that a Hopper SM takes for one chunk of it, without a table and with one.
_BY_WGMMA = {
    Tiling(64, 64, 1, 1, 2, 4): (0.15, 0.20),
    Tiling(128, 128, 1, 1, 2, 2): (0.23, 0.29),
    Tiling(128, 128, 2, 1, 1, 2): (0.42, 0.53),
    Tiling(48, 24, 2, 2, 1, 2): (0.51, 0.65),
    Tiling(96, 48, 2, 2, 1, 2): (0.70, 0.77),
    Tiling(128, 64, 2, 2, 1, 2): (0.79, 0.95),
    Tiling(256, 128, 2, 1, 1, 1): (0.77, 0.74),
    Tiling(144, 144, 2, 2, 1, 1): (0.90, 1.06),
}
_BY_MMA = {
    Tiling(64, 32, 1, 1, 2, 2): (0.26, 0.38),
    Tiling(64, 32, 2, 1, 1, 2): (0.43, 0.55),
    Tiling(96, 48, 2, 2, 1, 1): (1.10, 1.38),
}


def _small(most_rows: float, groups_per_block: float, card: Card) -> Tiling:
    """The fewer groups a block has, the more of its teams split K. More stages than these measured slower."""
    if most_rows > 16:
        return Tiling(32, 8, 1, 1, 4, 8) if groups_per_block <= 8 else Tiling(32, 8, 3, 1, 1, 5)
    tokens = 8 if most_rows <= 8 and not card.is_hopper else 16  # which leaves room for a third stage
    return Tiling(tokens, 8, 1, 1, 4, 8, 4) if groups_per_block <= 4 else Tiling(16, 8, 2, 1, 2, 8, 3)


@functools.lru_cache(maxsize=4096)
def choose(format: Format, rows: int, experts: int, n: int, planes: int, card: Card) -> Tiling | None:
    """The counts are on the device, so this guesses that rows fall on experts at random. Only speed depends on it."""
    mean, processors, times = rows / experts, card.processors, _BY_WGMMA if card.is_hopper else _BY_MMA
    spread = math.sqrt(mean) if experts > 1 else 0

    def time(tiling: Tiling) -> float:
        bands = sum(math.ceil(count / tiling.tokens) for count in (mean - spread, mean + spread)) / 2
        tiles = experts * bands * math.ceil(n / tiling.features)
        waves = math.ceil(tiles / processors) if experts == 1 else max(tiles / processors, 1)
        return times[tiling][format.table_bytes > 0] * waves

    if (most_rows := mean + 2.5 * spread) <= 32 and not format.table_bytes:  # a table's stages cannot be so long
        ranked = [_small(most_rows, min(rows, experts) * n / 16 / processors, card)]
    else:
        ranked = sorted(times, key=time)
    return next(filter(None, (tiling.fitted(format, planes, card) for tiling in ranked)), None)
