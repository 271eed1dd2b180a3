"""Plans and launches tall.cu, and says when it is faster than the other products."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from ..._runtime import cards, nvrtc
from ..._runtime.cards import Card
from ..._runtime.nvrtc import Kernel
from ...code import Code
from ...spec import MatrixSpec
from . import matmul as cuda_matmul

FEWEST_ROWS, MOST_ROWS = 33, 3072  # by 4096 rows, decoding once for cuBLAS is as fast or faster
# The tokens of a tile, each with the µs that an H100's processor takes for 64 columns of it.
TILINGS = {64: 0.36, 128: 0.42, 256: 0.7}


def wgmma_defines(columns: int, integers: bool = False) -> dict[str, str]:
    """For hopper.cu. The product is in float16, or of unsigned bytes with signed ones."""
    sums = columns // 2
    d, a = (",".join(f"%{i}" for i in numbers) for numbers in (range(sums), range(sums, sums + 4)))
    kind, options, register = ("k32.s32.u8.s8", "1", "r") if integers else ("k16.f32.f16.f16", "1, 1, 1, 0", "f")
    instruction = f"wgmma.mma_async.sync.aligned.m64n{columns}{kind} {{{d}}}, {{{a}}}, %{sums + 4}, {options};"
    return {"SUMS": ", ".join(f'"+{register}"(d[{i}])' for i in range(sums)), "WGMMA": f'"{instruction}"'}


def plan(code: Code, entry: torch.dtype, tokens: int, card: Card) -> Kernel:
    fixed, stage = cuda_matmul.TABLE_BYTES + 8 * 16 * 48, 128 * tokens + 1024 * code.K + 16
    stages = min((card.shared_bytes - fixed) // stage, 8)
    defines = cuda_matmul.code_defines(code, entry, torch.float16)
    defines |= {"TOKENS": tokens, "STAGES": stages} | wgmma_defines(tokens)
    files, size = ("fragments", "hopper", "tall"), fixed + stages * stage
    return Kernel(files, defines, 384, size, pdl=True, needs_hopper=True)


@functools.cache
def _kernels(code: Code, entry: torch.dtype, device: torch.device) -> dict[int, Kernel]:
    """All are built at once, and so is their rival, so that no later batch waits for the compiler."""
    card = cards.card_of(device)
    kernels = {tokens: plan(code, entry, tokens, card) for tokens in TILINGS}
    for kernel in (*kernels.values(), cuda_matmul.plan_decode(code, entry, torch.float16, card)):
        nvrtc.load(kernel, device)
    return kernels


def _tiles(rows: int, sizes: Sequence[int], tokens: int) -> int:
    return -(-rows // tokens) * sum(-(-size // 128) for size in sizes)


@functools.lru_cache(maxsize=4096)
def _fastest(rows: int, columns: int, sizes: tuple[int, ...], processors: int) -> int | None:
    """The tokens of a tile, or None if another product is faster, as with few tiles. By times fitted on an H100."""
    times: dict[int | None, float] = {
        tokens: 8 + -(-_tiles(rows, sizes, tokens) // processors) * columns / 64 * each
        for tokens, each in TILINGS.items()
    }
    millions = columns * sum(sizes) / 1e6
    if rows <= cuda_matmul.MOST_ROWS:
        times[None] = -(-rows // 32) * (2.5 + 0.36 * millions)
    else:  # decoding, and then cuBLAS
        times[None] = 4 * len(sizes) + millions * (0.95 + max(0.65, rows / 370))
    return min(times, key=times.__getitem__)


def choose(rows: int, specs: Sequence[MatrixSpec], tlut: Tensor) -> Kernel | None:
    """The kernel for these matrices, unless another product is faster or the GPU is no Hopper."""
    if not FEWEST_ROWS <= rows <= MOST_ROWS or not (card := cards.card_of(tlut.device)).is_hopper:
        return None
    tokens = _fastest(rows, specs[0].in_features, tuple([spec.out_features for spec in specs]), card.processors)
    return _kernels(specs[0].code, tlut.dtype, tlut.device).get(tokens or 0)


def matmul(kernel: Kernel, x: Tensor, matrices: Sequence[tuple[Tensor, Tensor, MatrixSpec]]) -> Tensor:
    """x[i] Dᵢᵀ side by side, for up to three of one code. x [matrices, rows, columns] is as our transform chunks it."""
    (_, rows, columns), sizes = x.shape, [spec.out_features for _, _, spec in matrices]
    blocks, y = (
        min(_tiles(rows, sizes, kernel.defines["TOKENS"]), cards.card_of(x.device).processors),
        x.new_empty(rows, sum(sizes)),
    )
    fields = [value for bits, table, spec in matrices for value in (bits, table, spec.out_features // 32)]
    nvrtc.launch(kernel, x.device, (blocks, 1), x, y, rows, columns // 64, *fields, *[0] * (9 - len(fields)))
    return y
