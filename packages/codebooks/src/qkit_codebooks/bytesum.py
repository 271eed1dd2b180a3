"""The constants of the byte-sum codes, which need no table.

A state s gives the four bytes of s * M, each less 127.5. Its V weights are a V x 4 frame of small integers times those.
"""

from ._checks import check_int

Frame = tuple[tuple[int, ...], ...]

MAX_L = 16  # the kernels cut a state out of two bytes
# A row of the frame may have this sum of magnitudes, with which a weight is exact in float16.
_LONGEST_ROW = 8

_SUM: Frame = ((1, 1, 1, 1),)
# EXL3's hashes: a state is multiplied by the first number, and the second is added.
EXL3_HASHES = {"3inst": (89226354, 64248484), "mcg": (0xCBAC1FED, 0), "mul1": (0x83DCD12D, 0)}
# By (L, K, V): the best of a random search on Gaussian input. A checkpoint stores its own, so these may improve.
# The columns of a frame for two weights point about 45° apart, so that the pairs fill an octagon and not a square.
_TUNED: dict[tuple[int, int, int], tuple[int, Frame]] = {
    (12, 1, 2): (0x97233291, ((-2, 2, -1, 1), (-1, -1, -2, -2))),
    (12, 2, 2): (0x906E3E0F, ((-1, -2, 1, -2), (-2, 1, -2, -1))),
    (12, 3, 2): (0x3F7DC10F, ((2, 1, 2, 1), (-1, -2, 1, 2))),
    (12, 4, 2): (0xF94E9223, ((2, 1, -2, -1), (-1, 2, -1, 2))),
    (12, 5, 1): (0x279D1241, _SUM),
    (12, 6, 1): (0x31F96EA5, _SUM),
    (12, 7, 1): (0xD6DF7FC3, _SUM),
    (12, 8, 1): (0x8E75847D, _SUM),
    (16, 2, 2): (0xC0D64E57, ((-1, 2, 2, 1), (2, 1, -1, 2))),
    (16, 3, 2): (0x60C80CF9, ((-1, 2, 1, 2), (2, 1, 2, -1))),
    (16, 4, 2): (0x5E2C43FD, ((1, 2, 2, -1), (2, -1, 1, 2))),
}


def tuned(L: int, K: int, V: int) -> tuple[int, Frame]:
    """The multiplier and the frame of a new code."""
    return _TUNED.get((L, K, V), (EXL3_HASHES["mul1"][0], _SUM) if V == 1 else _TUNED[16, 2, 2])


def unit(V: int) -> float:
    """What a weight is multiplied by: the power of two that brings the usual frames' spread nearest to 1."""
    return 1 / (128 * V)


def checked_frame(frame: object, V: int) -> Frame:
    if not isinstance(frame, list | tuple) or [isinstance(r, list | tuple) and len(r) for r in frame] != [4] * V:
        raise ValueError(f"frame must have V={V} rows of 4 integers, got {frame!r}")
    for i, row in enumerate(frame):
        for entry in row:
            check_int(f"each entry of frame[{i}]", entry, -_LONGEST_ROW, _LONGEST_ROW)
        if sum(row) % 2 or not 0 < sum(map(abs, row)) <= _LONGEST_ROW:
            rule = f"an even sum, and magnitudes that add up to between 2 and {_LONGEST_ROW}"
            raise ValueError(f"frame[{i}] must have {rule}, got {list(row)}")
    return tuple(map(tuple, frame))
