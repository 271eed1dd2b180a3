"""Plans and launches `matmul.cu`."""

import functools
import struct
from importlib import resources
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._checks import warn_slow
from .._coded import Coded

_ARGUMENTS = struct.Struct("11Q8i")
_C_TYPES = {None: "int", torch.int32: "int", torch.int64: "long long"}


class Tiling(NamedTuple):
    warps: int
    tiles: int  # of 16 rows of W
    octets: int  # of 8 rows of x
    resident: int  # blocks that must fit on one multiprocessor
    ahead: int = 0
    trigger: int = 2


def choose_tiling(rows: int, N: int, experts: int, processors: int) -> Tiling:
    """`experts` is 0 for a dense product."""
    if experts:
        return Tiling(8, 2, 1, 3) if rows <= 4 * experts else Tiling(8, 4, 4, 1)
    octets = 1 if rows <= 8 else 2 if rows <= 16 else 4
    tiles = 4 if N > 32 * processors else 2 if N > 16 * processors else 1
    return Tiling(8 if octets == 4 else 16, tiles, octets, 1)


def source(tiling: Tiling, dtype: torch.dtype, nested: bool, offsets: Any, gather: Any) -> str:
    """The program for these dtypes of x, `offsets` and `gather`."""
    defines = {name.upper(): value for name, value in tiling._asdict().items()}
    defines |= {"BFLOAT": int(dtype == torch.bfloat16), "NESTED": int(nested), "GROUPED": int(offsets is not None)}
    defines |= {"Offset": _C_TYPES[offsets], "Index": _C_TYPES[gather]}
    text = (resources.files(__package__) / "matmul.cu").read_text("utf-8")
    return "".join(f"#define {name} {value}\n" for name, value in defines.items()) + text


@functools.cache
def _gpu(device: torch.device) -> tuple[int, int] | None:
    """The architecture and the count of multiprocessors, if the kernel can run there. If a GPU cannot, says why."""
    if device.type != "cuda":
        return None
    found = torch.cuda.get_device_properties(device)
    arch = 10 * found.major + found.minor
    try:
        from cuda.bindings import nvrtc

        if arch >= 80 and not torch.version.hip and arch in nvrtc.nvrtcGetSupportedArchs()[1]:
            return arch, found.multi_processor_count
        reason = f"the tuned kernel does not support sm_{arch}"
    except (ImportError, RuntimeError) as error:
        reason = f"NVRTC is not available ({error})"
    warn_slow(f"{reason}, so 4-bit products use their slower Triton kernel")
    return None


def takes(x: Tensor, w: Coded) -> bool:
    """It needs 16-bit x and rows of whole runs, counts runs in 32 bits, and finds nested scales by a shift."""
    return (
        x.dtype != torch.float32
        and w.shape[-1] % 32 == 0
        and w.size < 2**36
        and w.shape[-1] < 2**26
        and w.codes.data_ptr() % 16 == 0
        and w.nested_blocksize.bit_count() == 1
        and _gpu(x.device) is not None
    )


@functools.cache
def _kernel(index: int, arch: int, tiling: Tiling, *kinds: Any) -> Any:
    from . import nvrtc

    binary = nvrtc.build(source(tiling, *kinds), str(arch))
    return nvrtc.Kernel(binary, "matmul", index, 32 * tiling.warps, 0, arch >= 90 and tiling.trigger > 0)


def count_tiles(rows: int, height: int, experts: int) -> int:
    """The most tiles that `rows` can need. The rows before and after all experts have tiles too."""
    return min(rows, (rows + (height - 1) * (experts + 2 if experts else 1)) // height)


def matmul(x: Tensor, w: Coded, bias: Tensor | None, offsets: Tensor | None, gather: Tensor | None) -> Tensor:
    gpu = _gpu(x.device)
    assert gpu is not None
    (N, K), experts = w.shape[-2:], 0 if offsets is None else w.shape[0]
    rows = (x if gather is None else gather).shape[0]
    x, y = x.clone() if x.data_ptr() % 16 else x, x.new_empty(rows, N)
    tiling = choose_tiling(rows, N, experts, gpu[1])
    kinds = x.dtype, w.offset is not None, *(None if index is None else index.dtype for index in (offsets, gather))
    addresses = [0 if tensor is None else tensor.data_ptr() for tensor in (*w.tensors, x, bias, offsets, gather, y)]
    shifts = w.blocksize.bit_length() - 6, min(w.nested_blocksize.bit_length() - 1, 31)
    arguments = _ARGUMENTS.pack(*addresses, rows, x.shape[0], experts or 1, N, K // 32, *shifts, w.low_first)
    blocks = -(-N // (16 * tiling.tiles)) * count_tiles(rows, 8 * tiling.octets, experts)
    _kernel(x.device.index, gpu[0], tiling, *kinds)(blocks, arguments)
    return y
