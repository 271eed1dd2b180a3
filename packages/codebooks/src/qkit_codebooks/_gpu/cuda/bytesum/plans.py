"""Chooses the kernels of a layer, and how they share out its work."""

import functools
from typing import Any, NamedTuple

import torch

from ...._runtime.cards import Card
from ...._runtime.nvrtc import C_TYPES, Kernel
from ....code import Code
from ..tall import wgmma_defines

MOST_INPUTS = 128 * 32 * 8  # rotate.cu holds a row in registers
FEW_ROWS = 4
# Beyond these, decoding once for the library's product is faster: on Hopper, and on any other card.
MOST_ROWS_BY_WGMMA, MOST_ROWS_BY_MMA = 1 << 30, 256
_PREFETCHED_BYTES = 16 << 20  # of one launch; more would push its own first weights out of L2
_TYPES = C_TYPES | {torch.int16: "short", torch.int32: "int", torch.int64: "i64"}
AFTER_FEW, AFTER_MANY, AFTER_LIBRARY = range(3)


class Build(NamedTuple):
    """All that a kernel's source depends on, but for its tiling. `layer.cu` names these."""

    code: Code
    dtypes: tuple[torch.dtype, ...]  # of x, SU, SV, the bias, the norm, the counts and `gather`
    gate: int
    adds: bool
    norms: bool
    grouped: bool

    def defines(self, inputs: bool = True) -> dict[str, Any]:
        """A kernel that does not read the `inputs` is built once for all the steps before a product."""
        types = dict(zip(("X", "InScale", "OutScale", "Bias", "Norm", "Count", "Index"), self.dtypes, strict=True))
        steps = {"GATE": self.gate, "ADDS": int(self.adds), "NORMS": int(self.norms)}
        if not inputs:
            types["Norm"], steps = types["X"], dict.fromkeys(steps, 0)
        named = {name: _TYPES[dtype] for name, dtype in types.items()}
        return _code_defines(self.code) | named | steps | {"GROUPED": int(self.grouped)}


class Launch(NamedTuple):
    kernel: Kernel
    grid: tuple[int, int]


class Plan(NamedTuple):
    """The launches before, of and after the product. With no product of ours, the library's takes its place."""

    rotate: Launch | None
    product: Launch | None
    finish: Launch | None
    splits: int = 1
    prefetched: int = 0


class Sizes(NamedTuple):
    """Of a call. A tile is a run of 128 outputs."""

    rows: int
    inputs: int
    tiles: int
    matrices: int
    experts: int


def _code_defines(code: Code) -> dict[str, Any]:
    rows = [int.from_bytes(bytes(entry % 256 for entry in row), "little") for row in (*code.frame, [0])]
    numbers = {"MULTIPLIER": code.multipliers[0], "FRAME_0": rows[0], "FRAME_1": rows[1]}
    return {"L": code.L, "K": code.K, "V": code.V} | {name: f"{value:#x}u" for name, value in numbers.items()}


def _files(*names: str) -> tuple[str, ...]:
    return tuple(f"bytesum/{name}" for name in ("instructions", "states", *names))


def _power_of_two(n: int) -> int:
    return 1 << (n - 1).bit_length()


@functools.cache
def decode_kernel(code: Code, dtype: torch.dtype) -> Kernel:
    return Kernel(_files("decode_chunks"), _code_defines(code) | {"Out": C_TYPES[dtype]}, 256, 0)


def few_kernel(build: Build, rows: int, warps: int, splits: int, card: Card) -> Kernel:
    K, V = build.code.K, build.code.V
    size = 8 * rows * (8 * (128 // V + 4) + 2 * 544)
    defines = build.defines() | {"ROWS": rows, "AHEAD": 8 if K <= 2 else 4 if K <= 4 else 2, "BLOCKS": 2}
    defines |= {"CLUSTERS": int(card.clusters), "SHARED_BYTES": size}
    cluster = splits if card.clusters else 1
    return Kernel(_files("layer", "few_rows"), defines, 32 * warps, size, card.pdl, cluster=cluster)


def many_kernel(build: Build, tokens: int, card: Card) -> Kernel:
    by_wgmma, blocks = card.is_hopper and tokens >= 64, 4 if tokens <= 16 else 3 if tokens <= 64 else 256 // tokens
    stage, sums = 128 * tokens + 1024 * build.code.K, 4 * 132 * tokens
    room = card.shared_bytes // blocks - 1024 - 4 * tokens - 128
    stages = max(min(room // stage, 8), 4 if by_wgmma else 3)
    size = max(stages * stage, sums) + 4 * tokens + 16 * stages
    defines = build.defines(inputs=False) | {"TOKENS": tokens, "STAGES": stages, "BLOCKS": blocks, "SHARED_BYTES": size}
    files = ("hopper",) * by_wgmma + _files("layer", "many_rows")
    return Kernel(files, defines | (wgmma_defines(tokens) if by_wgmma else {}), 256, size, card.pdl, by_wgmma)


def _rotate(build: Build, sizes: Sizes, chunked: bool, card: Card) -> Launch:
    """Few rows want all the warps that they can use, and many want several blocks on a processor."""
    runs, warps = -(-sizes.inputs // 128), 32 if sizes.rows * sizes.matrices <= 2 * card.processors else 8
    each = min(_power_of_two(-(-runs // warps)), 8)
    defines = build.defines() | {"RUNS": each, "CHUNKED": int(chunked)}
    kernel = Kernel(_files("layer", "rotate"), defines, 32 * -(-runs // each), 256, card.pdl)
    return Launch(kernel, (sizes.rows, sizes.matrices))


def _finish(build: Build, sizes: Sizes, after: int, card: Card) -> Launch:
    rows, share = (4, "f16") if after == AFTER_LIBRARY else (1, "f32")
    defines = build.defines(inputs=after == AFTER_FEW) | {"AFTER": after, "ROWS": rows, "Share": share}
    warps = sizes.tiles * -(-sizes.rows // rows)
    return Launch(Kernel(_files("layer", "finish"), defines, 128, 0, card.pdl), (-(-warps // 4), 1))


def _prefetched(blocks: int) -> int:
    return _PREFETCHED_BYTES // (8 * blocks) // 256 * 256


def few_plan(build: Build, sizes: Sizes, warps: int, splits: int, card: Card) -> Plan:
    rows, blocks = (1, sizes.tiles * sizes.rows) if build.grouped else (_power_of_two(sizes.rows), sizes.tiles)
    product = Launch(few_kernel(build, rows, max(warps, rows), splits, card), (blocks, splits))
    finish = _finish(build, sizes, AFTER_FEW, card) if splits > 1 and not card.clusters else None
    return Plan(None, product, finish, splits, _prefetched(blocks * splits) if card.pdl else 0)


def _bands(sizes: Sizes, tokens: int) -> int:
    """The most that any counts can make."""
    return (sizes.rows + min(sizes.experts, sizes.rows) * (tokens - 1)) // tokens


def many_plan(build: Build, sizes: Sizes, tokens: int, splits: int, card: Card) -> Plan:
    product = Launch(many_kernel(build, tokens, card), (sizes.tiles * _bands(sizes, tokens), splits))
    finish = _finish(build, sizes, AFTER_MANY, card) if splits > 1 else None
    return Plan(_rotate(build, sizes, True, card), product, finish, splits, _prefetched(sizes.tiles * splits) // 2)


def library_plan(build: Build, sizes: Sizes, card: Card) -> Plan:
    return Plan(_rotate(build, sizes, False, card), None, _finish(build, sizes, AFTER_LIBRARY, card))


def _few_tiling(build: Build, sizes: Sizes, card: Card) -> tuple[int, int]:
    blocks, runs = sizes.tiles * (sizes.rows if build.grouped else 1), -(-sizes.inputs // 128)
    splits = max(min(2 * card.processors // blocks, runs // 8, 8), 1) if card.clusters or not build.grouped else 1
    return min(runs, 8), splits


def _many_tiling(build: Build, sizes: Sizes, card: Card) -> tuple[int, int]:
    wanted = sizes.rows if not build.grouped else -(-3 * sizes.rows // (2 * sizes.experts))
    tokens = min(max(_power_of_two(wanted), 16), 128 if card.is_hopper else 64)
    room = many_kernel(build, tokens, card).defines["BLOCKS"] * card.processors // (sizes.tiles * _bands(sizes, tokens))
    return tokens, 1 if build.grouped else max(min(room, sizes.inputs // 512, 8), 1)


@functools.lru_cache(maxsize=4096)
def plan(build: Build, sizes: Sizes, card: Card) -> Plan:
    if sizes.rows <= (max(sizes.experts // 2, 1) if build.grouped else FEW_ROWS):
        return few_plan(build, sizes, *_few_tiling(build, sizes, card), card)
    if build.grouped or sizes.rows <= (MOST_ROWS_BY_WGMMA if card.is_hopper else MOST_ROWS_BY_MMA):
        return many_plan(build, sizes, *_many_tiling(build, sizes, card), card)
    return library_plan(build, sizes, card)
