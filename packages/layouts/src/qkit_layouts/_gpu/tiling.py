"""The choice of tiles for the Hopper matmul. matmul.cu explains the names."""

from typing import NamedTuple

_SHARED_BYTES, _RESERVED_BYTES = 228 << 10, 1 << 10  # of an SM, and of each block on it


class Tiling(NamedTuple):
    tokens: int
    token_step: int
    feature_teams: int
    warp_groups: int
    depth_teams: int
    stage_chunks: int
    resident: int = 1  # blocks on an SM
    most_stages: int = 8

    @property
    def features(self) -> int:
        return 64 * self.feature_teams * self.warp_groups

    @property
    def threads(self) -> int:
        return 128 * (self.feature_teams * self.depth_teams + 1)

    @property
    def consumer_registers(self) -> int:
        """What a consumer can have once the producer keeps only 56; or 0 if an even share holds its sums."""
        teams, share = self.threads // 128, 65536 // self.resident // self.threads // 8 * 8
        if self.warp_groups * (self.tokens // 2 + 24) + 40 <= share:
            return 0
        return (share * teams - 56) // (teams - 1) // 8 * 8

    def stages_and_bytes(self, planes: int) -> tuple[int, int]:
        """As many stages as fit, and the size of `Shared` with them."""
        stage = self.stage_chunks * (128 * planes * self.tokens + 34 * self.features) + 16
        sums = self.depth_teams * min(self.tokens, 32) * (64 * self.warp_groups + 4)
        staging = 4 * self.feature_teams * (sums + self.tokens)
        stages = min((_SHARED_BYTES // self.resident - _RESERVED_BYTES - staging) // stage, self.most_stages)
        return stages, stages * stage + staging


def choose(rows: int, experts: int, n: int, planes: int, processors: int) -> Tiling:
    if rows <= 8 * experts:
        return Tiling(16, 8, 1, 1, 2, 2, 2)
    if rows <= 48 * experts:
        return Tiling(64, 32, 2, 1, 1, 1)
    return Tiling(128 if planes < 3 else 64, 64, 2, 2, 1, 1)
