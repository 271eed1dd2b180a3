"""The choice of tiles for the Hopper matmul. matmul.cu explains the names."""

import functools
import math
from typing import NamedTuple

from ..._runtime.cards import Card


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

    def stages_and_bytes(self, planes: int, card: Card) -> tuple[int, int]:
        """As many stages as fit, and the size of `Shared` with them."""
        stage = self.stage_chunks * (128 * planes * self.tokens + 34 * self.features) + 16
        sums = self.depth_teams * min(self.tokens, 32) * (64 * self.warp_groups + 4)
        staging = 4 * self.feature_teams * (sums + self.tokens)
        stages = min((card.shared_bytes - staging) // stage, self.most_stages)
        return stages, stages * stage + staging


# Tiles for wgmma, each with the µs that an H100's SM takes for one chunk of it.
_LARGE = {
    Tiling(64, 64, 1, 1, 2, 4): 0.15,
    Tiling(128, 128, 1, 1, 2, 2): 0.23,
    Tiling(128, 128, 2, 1, 1, 2): 0.42,
    Tiling(48, 24, 2, 2, 1, 3): 0.51,
    Tiling(96, 48, 2, 2, 1, 2): 0.70,
    Tiling(128, 64, 2, 2, 1, 2): 0.79,
    Tiling(144, 144, 2, 2, 1, 1): 0.90,
}


def _small(most_rows: float, groups_per_block: float) -> Tiling:
    """The fewer groups a block has, the more of its teams split K. More stages than these measured slower."""
    if most_rows > 16:
        return Tiling(32, 8, 1, 1, 4, 8) if groups_per_block <= 8 else Tiling(32, 8, 3, 1, 1, 5)
    return Tiling(16, 8, 1, 1, 4, 8, 4) if groups_per_block <= 4 else Tiling(16, 8, 2, 1, 2, 8, 3)


@functools.lru_cache(maxsize=4096)
def choose(rows: int, experts: int, n: int, planes: int, card: Card) -> Tiling:
    """The counts are on the device, so this guesses that rows fall on experts at random. Only speed depends on it."""
    mean, processors = rows / experts, card.processors
    spread = math.sqrt(mean) if experts > 1 else 0

    def time(tiling: Tiling) -> float:
        bands = sum(math.ceil(count / tiling.tokens) for count in (mean - spread, mean + spread)) / 2
        tiles = experts * bands * math.ceil(n / tiling.features)
        return _LARGE[tiling] * (math.ceil(tiles / processors) if experts == 1 else max(tiles / processors, 1))

    if (most_rows := mean + 2.5 * spread) <= 32:
        best = _small(most_rows, min(rows, experts) * n / 16 / processors)
    else:
        best = min(_LARGE, key=time)
    while best.stages_and_bytes(planes, card)[0] < 3 and best.stage_chunks > best.depth_teams:
        best = best._replace(stage_chunks=best.stage_chunks - best.depth_teams)
    return best
