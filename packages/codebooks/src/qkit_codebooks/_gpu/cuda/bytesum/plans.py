"""Chooses the kernels of a layer, and says how each is built and launched."""

import functools
from typing import Any, NamedTuple

import torch

from ...._runtime.cards import Card
from ...._runtime.nvrtc import C_TYPES, Kernel
from ....bytesum import EXL3_HASHES
from ....code import Code
from ..tall import wgmma_defines
from .tilings import Few, Many, Sizes, few_tiling, many_tiling

MOST_INPUTS = 128 * 32 * 8  # rotate.cu holds a row in registers
FEW_ROWS = 4
MOST_ROWS_BY_MMA = 256  # beyond which, without wgmma, decoding once for the library's product is faster
_PREFETCHED_BYTES = 3 << 20  # of one launch; more would hold up the one before it
_TYPES = C_TYPES | {torch.int16: "short", torch.int32: "int", torch.int64: "i64"}
_FOR_LIBRARY, _FOR_FLOATS, _FOR_INTEGERS = range(3)
_KINDS = {"bytesum": 0, "mul1": 1}  # as `states.cu` numbers them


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
    rotated: int = 0  # the size of what `rotate` makes of a row, in units of two bytes


def _code_defines(code: Code) -> dict[str, Any]:
    frame = (*(code.frame or [[1] * 4]), [0])
    rows = [int.from_bytes(bytes(entry % 256 for entry in row), "little") for row in frame]
    multiplier, increment = EXL3_HASHES.get(code.decode_mode, (code.multipliers[0], 0))
    numbers = {"MULTIPLIER": multiplier, "INCREMENT": increment, "FRAME_0": rows[0], "FRAME_1": rows[1]}
    sizes = {"L": code.L, "HALF_BITS": int(2 * code.K), "V": code.V, "KIND": _KINDS.get(code.decode_mode, 2)}
    return sizes | {name: f"{value:#x}u" for name, value in numbers.items()}


def _files(*names: str) -> tuple[str, ...]:
    return tuple(f"bytesum/{name}" for name in ("instructions", "states", *names))


def _power_of_two(n: int) -> int:
    return 1 << (n - 1).bit_length()


@functools.cache
def decode_kernel(code: Code, dtype: torch.dtype) -> Kernel:
    return Kernel(_files("decode_chunks"), _code_defines(code) | {"Out": C_TYPES[dtype]}, 256, 0)


def few_kernel(build: Build, rows: int, tiling: Few, card: Card) -> Kernel:
    of_block, of_warp = tiling.shared_bytes(build.code, rows)
    defines = build.defines() | {"ROWS": rows, "AHEAD": tiling.ahead, "CLUSTERS": int(tiling.clusters)}
    defines |= {"BLOCK_BYTES": of_block, "WARP_BYTES": of_warp}
    size, cluster = of_block + tiling.warps * of_warp, tiling.splits if tiling.clusters else 1
    return Kernel(_files("layer", "few_rows"), defines, 32 * tiling.warps, size, card.pdl, cluster=cluster)


def many_kernel(build: Build, tiling: Many, card: Card) -> Kernel:
    """It asks for so much memory that no more than `blocks` share a processor.

    A kernel that starts early would otherwise crowd onto the first processors that come free.
    """
    tokens, splits, blocks, span, integers, by_wgmma, clusters = tiling
    stages, cluster = max(tiling.stages(build.code, card), 3), splits if clusters else 1
    size = max(stages * tiling.stage_bytes(build.code), 4 * 132 * tokens) + 16 * tokens + 16 * stages
    defines = build.defines(inputs=False) | {"TOKENS": tokens, "STAGES": stages, "SPAN": span, "BLOCKS": blocks}
    defines |= {"INTEGERS": int(integers), "CLUSTERS": int(cluster > 1), "SHARED_BYTES": size}
    defines |= wgmma_defines(tokens << integers, integers) if by_wgmma else {}
    files = ("hopper",) * by_wgmma + _files("layer", "many_rows")
    return Kernel(files, defines, 256, max(size, card.shared_bytes // (blocks + 1)), card.pdl, by_wgmma, cluster)


def _rotate(build: Build, sizes: Sizes, splits: int, purpose: int, card: Card) -> Launch:
    """Few rows want all the warps that they can use, and many want several blocks on a processor."""
    runs, blocks = -(-sizes.runs // splits), sizes.matrices * splits
    warps = 32 if sizes.rows * sizes.matrices * sizes.runs <= 32 * card.processors else 8 if runs > 16 else 4
    each = min(_power_of_two(-(-runs // warps)), 8)
    defines = build.defines() | {"RUNS": each, "FOR": purpose}
    kernel = Kernel(_files("layer", "rotate"), defines, 32 * -(-runs // each), 384, card.pdl)
    return Launch(kernel, (sizes.rows, blocks))


def _finish(build: Build, sizes: Sizes, share: str, card: Card) -> Launch:
    rows = 4 if share == "f16" else 1
    defines = build.defines(inputs=False) | {"ROWS": rows, "Share": share}
    warps = sizes.tiles * -(-sizes.rows // rows)
    return Launch(Kernel(_files("layer", "finish"), defines, 128, 0, card.pdl), (-(-warps // 4), 1))


def _prefetched(blocks: int, card: Card) -> int:
    return _PREFETCHED_BYTES // (8 * blocks) // 256 * 256 if card.pdl else 0


def few_plan(build: Build, sizes: Sizes, tiling: Few, card: Card) -> Plan:
    rows, blocks = sizes.few_rows_and_blocks()
    kernel, splits = few_kernel(build, rows, tiling._replace(warps=max(tiling.warps, rows)), card), tiling.splits
    finish = _finish(build, sizes, "f32", card) if splits > kernel.cluster else None
    return Plan(None, Launch(kernel, (blocks, splits)), finish, splits, _prefetched(blocks * splits, card))


def many_plan(build: Build, sizes: Sizes, tiling: Many, card: Card) -> Plan:
    kernel, splits = many_kernel(build, tiling, card), tiling.splits
    rotate = _rotate(build, sizes, splits, _FOR_INTEGERS if tiling.integers else _FOR_FLOATS, card)
    product = Launch(kernel, (sizes.tiles * sizes.most_bands(tiling.tokens), splits))
    finish = _finish(build, sizes, "f32", card) if splits > kernel.cluster else None
    rotated = 128 * sizes.runs << tiling.integers
    return Plan(rotate, product, finish, splits, _prefetched(sizes.tiles * splits, card), rotated)


def library_plan(build: Build, sizes: Sizes, card: Card) -> Plan:
    rotate, finish = _rotate(build, sizes, 1, _FOR_LIBRARY, card), _finish(build, sizes, "f16", card)
    return Plan(rotate, None, finish, rotated=sizes.inputs)


@functools.lru_cache(maxsize=4096)
def plan(build: Build, sizes: Sizes, card: Card) -> Plan:
    if sizes.rows <= (max(sizes.experts // 2, 1) if sizes.grouped else FEW_ROWS):
        return few_plan(build, sizes, few_tiling(build.code, sizes, card), card)
    if sizes.grouped or card.is_hopper or sizes.rows <= MOST_ROWS_BY_MMA:
        return many_plan(build, sizes, many_tiling(build.code, sizes, card), card)
    return library_plan(build, sizes, card)
