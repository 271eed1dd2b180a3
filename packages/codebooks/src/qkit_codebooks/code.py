"""The parameters of a bitshift trellis code."""

from dataclasses import dataclass

from torch import Tensor

from . import bytesum
from ._checks import check_float, check_int
from ._runtime.checks import check_choice

# Kernels and checkpoints number the modes by their place here: only append.
DECODE_MODES = ("lut", "1mad", "2mad", "3inst", "quantlut", "quantlut_sym", "lattice", "bytesum", "mcg", "mul1")
EXL3_MODES = ("3inst", "mcg", "mul1")
COMPUTED_MODES = ("1mad", "2mad", "bytesum", *EXL3_MODES)
HALF_WIDTHS = (1.5, 2.5, 3.5)
MAX_L = 24  # a state at any bit offset fits four bytes; a search at this size already takes gigabytes

# Multipliers of the `lattice` mode by (L, K, V): the best of a random search on Gaussian input.
# A checkpoint stores its own, so these may improve.
_MULTIPLIERS = {
    (12, 1, 2): (0x3770, 0x82D0B50D),
    (12, 2, 2): (0x99E0, 0x40434CF0),
    (12, 3, 2): (0x81C0, 0x40E02070),
    (12, 4, 2): (0xC5A0, 0xE73CE2D0),
    (12, 5, 1): (0x1DF0, 0x86147106),
    (12, 6, 1): (0xDD60, 0x7FC4EEB0),
    (12, 7, 1): (0xECE0, 0x8477F670),
    (12, 8, 1): (0xCDE0, 0xA59B66F0),
    (16, 1, 2): (0xBD3B, 0x3942657D),
    (16, 2, 2): (0x3776, 0xF1491BBB),
    (16, 3, 2): (0x6B32, 0x24BC3599),
    (16, 4, 2): (0xB87A, 0x1A215C3D),
    (16, 5, 1): (0x4422, 0x1F69A211),
    (16, 6, 1): (0x41CD, 0x8F7C8E7C),
    (16, 7, 1): (0xC2A5, 0x5DED81E5),
    (16, 8, 1): (0xC8D6, 0x9D64E46B),
}


def _default_multipliers(L: int, K: int, V: int) -> tuple[int, int]:
    spare = max(16 - L, 0)  # the table index is read from the top of 16 bits
    return _MULTIPLIERS.get((L, K, V), ((0x6487 << spare) & 0xFFFF, (0x9E3779B1 << spare) & 0xFFFFFFFF))


@dataclass(frozen=True)
class Code:
    """Everything about a code except its table.

    Attributes:
        L: Bits per state.
        K: Bits per weight. `mul1` can also be read, though not searched, at 1.5, 2.5 and 3.5: its steps then add the
            whole numbers of bits below and above that by turns.
        V: Weights per step.
        decode_mode: How a state becomes V values.
        tlut_bits: The table has 2^tlut_bits rows; 0 for the computed modes.
        multipliers: The two hash constants of the `lattice` mode, or the one of `bytesum`; (0, 0) picks the tuned ones.
        frame: For `bytesum`, the V rows of four integers that weigh a hash's bytes; () picks the tuned ones.
    """

    L: int
    K: int
    V: int
    decode_mode: str
    tlut_bits: int
    multipliers: tuple[int, ...] = (0, 0)
    frame: bytesum.Frame = ()

    def __post_init__(self) -> None:
        mode = self.decode_mode
        check_int("L", self.L, 2, MAX_L)
        if not (mode == "mul1" and self.L == 16 and self.K in HALF_WIDTHS):
            check_int("K", self.K, 1)
        check_int("V", self.V, 1)
        check_choice("decode_mode", mode, DECODE_MODES)
        if self.step_bits >= self.L:
            raise ValueError(f"K * V must be less than L, got K={self.K}, V={self.V}, L={self.L}")
        widest = 2 if mode in ("lattice", "bytesum") else 1 if mode in COMPUTED_MODES else self.V
        check_int(f"V of decode_mode {mode!r}", self.V, 1, widest)
        table_bits = {"lut": (self.L, self.L), "quantlut": (1, 16), "quantlut_sym": (1, 15), "lattice": (1, 16)}
        check_int(f"tlut_bits of decode_mode {mode!r}", self.tlut_bits, *table_bits.get(mode, (0, 0)))
        if mode == "bytesum":
            self._settle_bytesum()
        else:
            self._settle_multipliers()

    def _settle_bytesum(self) -> None:
        check_int("L of decode_mode 'bytesum'", self.L, 2, bytesum.MAX_L)
        multiplier, frame = bytesum.tuned(self.L, self.K, self.V)
        given = (multiplier,) if tuple(self.multipliers) == (0, 0) else tuple(self.multipliers)
        if len(given) != 1:
            raise ValueError(f"multipliers must hold one number for decode_mode 'bytesum', got {given}")
        check_int("multipliers[0]", given[0], 1, 2**32 - 1)
        object.__setattr__(self, "multipliers", given)
        object.__setattr__(self, "frame", bytesum.checked_frame(self.frame or frame, self.V))

    def _settle_multipliers(self) -> None:
        if self.frame != ():
            raise ValueError(f"frame must be () unless decode_mode is 'bytesum', got {self.frame!r}")
        pair = tuple(self.multipliers)
        if len(pair) != 2 or (self.decode_mode != "lattice" and pair != (0, 0)):
            raise ValueError(f"multipliers must be a pair, and only decode_mode 'lattice' has them, got {pair}")
        check_int("multipliers[0]", pair[0], 0, 2**16 - 1)
        check_int("multipliers[1]", pair[1], 0, 2**32 - 1)
        if self.decode_mode == "lattice" and pair == (0, 0):
            pair = _default_multipliers(self.L, self.K, self.V)
        object.__setattr__(self, "multipliers", pair)

    @property
    def step_bits(self) -> int:
        """New bits per step, K * V; at half a width, those of the first step."""
        return int(self.K * self.V)

    @property
    def has_half(self) -> bool:
        return self.K in HALF_WIDTHS

    @property
    def has_table(self) -> bool:
        return self.decode_mode not in COMPUTED_MODES

    @property
    def mode_index(self) -> int:
        return DECODE_MODES.index(self.decode_mode)

    def words(self, T: int) -> int:
        """16-bit words that a sequence of T weights packs into."""
        return int(T * self.K + 15) // 16

    def check_length(self, name: str, T: int) -> None:
        """Raise unless T weights make a tail-biting sequence."""
        if T % self.V or T * self.K < self.L:
            raise ValueError(
                f"{name} must be a multiple of V={self.V} that holds at least L={self.L} bits at K={self.K}, got {T}"
            )

    def check_table(self, tlut: Tensor | None) -> None:
        """Raise unless `tlut` has the shape and kind of this code's table."""
        if self.has_table:
            check_float("tlut", tlut, (1 << self.tlut_bits, self.V))
        elif tlut is not None:
            raise ValueError(f"tlut must be None for decode_mode {self.decode_mode!r}, which has no table")
