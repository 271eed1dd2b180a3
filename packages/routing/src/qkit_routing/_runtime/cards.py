"""What a GPU offers. Every launcher chooses its kernel and its tiles from a `Card`."""

import functools
import os
from typing import NamedTuple

import torch

OLDEST_ARCH = 80  # the kernels need its bfloat16, its asynchronous copies and its `mma` shapes


class Card(NamedTuple):
    """
    Attributes:
        arch: NVIDIA's compute capability times ten, and 0 for any other maker.
        processors: How many multiprocessors (SMs) it has.
        shared_bytes: The most shared memory that one block may ask for.
        pdl: Whether it has programmatic dependent launch, which lets a kernel start before the last has ended.
        emulated: Whether QKIT_CARD has put this description in place of the real card's.
    """

    name: str
    arch: int
    processors: int
    shared_bytes: int
    clusters: bool = False
    pdl: bool = False
    fp8: bool = False
    emulated: bool = False

    @property
    def is_hopper(self) -> bool:
        """Only Hopper has `wgmma`: later cards dropped it."""
        return self.arch == 90

    def check_launch(
        self, kernel: str, shared_bytes: int, pdl: bool, needs_hopper: bool = False, cluster: int = 1
    ) -> None:
        """The limits on threads and registers are the same on every card, so the driver enforces those."""
        if shared_bytes > self.shared_bytes:
            need = f"{shared_bytes:,} bytes of shared memory"
            raise RuntimeError(f"kernel {kernel} needs {need}, but {self.name} allows {self.shared_bytes:,}")
        if (pdl and not self.pdl) or (needs_hopper and not self.is_hopper) or (cluster > 1 and not self.clusters):
            raise RuntimeError(f"kernel {kernel} needs a feature of Hopper that {self.name} lacks")


# Each row has the processors of the card that is named beside it. A real card reports its own.
CARDS = {
    card.name: card
    for card in (
        Card("sm_75", 75, 40, 65_536),  # T4
        Card("sm_80", 80, 108, 166_912),  # A100
        Card("sm_86", 86, 82, 101_376),  # RTX 3090
        Card("sm_89", 89, 128, 101_376, fp8=True),  # RTX 4090
        Card("sm_90", 90, 132, 232_448, clusters=True, pdl=True, fp8=True),  # H100
        Card("sm_100", 100, 148, 232_448, clusters=True, pdl=True, fp8=True),  # B200
        Card("sm_120", 120, 170, 101_376, clusters=True, pdl=True, fp8=True),  # RTX 5090
    )
}


def _real_card(device: torch.device) -> Card:
    found = torch.cuda.get_device_properties(device)
    if torch.version.hip:  # here `major` and `minor` number AMD's architectures: gfx90a would pass for Hopper
        return Card("an AMD GPU under ROCm", 0, found.multi_processor_count, 0)
    arch = 10 * found.major + found.minor
    nearest = [card for card in CARDS.values() if card.arch <= max(arch, 75)][-1]
    sizes = found.multi_processor_count, found.shared_memory_per_block_optin
    return Card(f"sm_{arch}", arch, *sizes, nearest.clusters, nearest.pdl, nearest.fp8)


@functools.cache
def card_of(device: torch.device) -> Card:
    """The device's description, or the one that QKIT_CARD names."""
    if device.type != "cuda":
        return Card("Triton's interpreter", 0, 4, 101_376)
    real = _real_card(device)
    if (name := os.environ.get("QKIT_CARD") or real.name) == real.name:
        return real
    within = [c.name for c in CARDS.values() if c.arch <= real.arch and c.shared_bytes <= real.shared_bytes]
    if name not in within or CARDS[name].is_hopper:
        rule = f"a card whose kernels {real.name} can run ({', '.join(within) or 'there is none'})"
        raise ValueError(f"QKIT_CARD must name {rule}, got {name!r}")
    return CARDS[name]._replace(emulated=True)


def widest_float(device: torch.device) -> torch.dtype:
    """Apple's GPUs have no float64."""
    return torch.float32 if device.type == "mps" else torch.float64
