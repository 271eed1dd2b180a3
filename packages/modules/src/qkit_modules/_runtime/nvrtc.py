"""Compiles CUDA C++ on first use, keeps the binaries on disk, and launches them on torch's stream."""

import contextlib
import ctypes
import functools
import hashlib
import os
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from . import DISTRIBUTION, PACKAGE, cards
from ._compat import current_device, current_stream
from .warning import warn_slow

try:
    from cuda.bindings import driver, nvrtc
except ImportError:  # only torch's CUDA builds bring it
    driver = nvrtc = None

C_TYPES = {torch.float16: "f16", torch.bfloat16: "bf16", torch.float32: "f32"}


@dataclass(frozen=True)
class Kernel:
    """One build of a kernel.

    Attributes:
        files: The `.cu` files in the package's `folder`, in order. The entry point is named after the last.
        shared_bytes: Its dynamic shared memory.
        pdl: It may start early, and then waits for the kernel before it by `griddepcontrol.wait`.
        cluster: How many blocks along the grid's second axis share their memory.
    """

    files: tuple[str, ...]
    defines: Mapping[str, Any]
    threads: int
    shared_bytes: int
    pdl: bool = False
    needs_hopper: bool = False
    cluster: int = 1
    folder: str = "_gpu/cuda"

    @property
    def name(self) -> str:
        return self.files[-1].rpartition("/")[2]

    def __hash__(self) -> int:
        return self._hash

    @functools.cached_property
    def _hash(self) -> int:  # each launch looks a kernel up twice
        return hash((self.files, *self.defines.items()))

    def source(self) -> str:
        paths = "_runtime/prelude", *(f"{self.folder}/{name}" for name in self.files)
        prelude, *texts = ((resources.files(PACKAGE) / f"{path}.cu").read_text("utf-8") for path in paths)
        return "".join([prelude, *(f"#define {name} {value}\n" for name, value in self.defines.items()), *texts])


def _checked(result: tuple[Any, ...]) -> Any:
    if int(result[0]):
        raise RuntimeError(f"a CUDA call failed with {result[0]!r}")
    return result[-1]


def problem(device: torch.device) -> str | None:
    """Why NVRTC cannot build kernels for this device."""
    card = cards.card_of(device)
    try:
        supported = _checked(nvrtc.nvrtcGetSupportedArchs())
    except (AttributeError, RuntimeError):  # the bindings are missing, or the library itself
        return "NVRTC is missing"
    return None if card.arch in supported else f"NVRTC does not support {card.name}"


@functools.cache
def usable(device: torch.device) -> bool:
    if (reason := problem(device)) and device.type == "cuda":
        warn_slow(f"{DISTRIBUTION} uses its Triton kernels in place of the tuned ones, since {reason}")
    return not reason


def _compile(source: str, target: str) -> bytes:
    program = _checked(nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], []))
    failed = int(nvrtc.nvrtcCompileProgram(program, 2, [f"-arch={target}".encode(), b"--std=c++17"])[0])
    product = "ProgramLog" if failed else "CUBIN" if target.startswith("sm") else "PTX"
    result = b" " * _checked(getattr(nvrtc, f"nvrtcGet{product}Size")(program))
    _checked(getattr(nvrtc, f"nvrtcGet{product}")(program, result))
    nvrtc.nvrtcDestroyProgram(program)
    if failed:
        raise RuntimeError(f"NVRTC could not compile a kernel:\n{result.decode()}")
    return result


def build(kernel: Kernel, card: cards.Card) -> bytes:
    """Machine code; or for an emulated card its PTX, which the driver translates for the real one. Needs no GPU."""
    source = kernel.source()
    target = f"{'compute' if card.emulated else 'sm'}_{card.arch}{'a' * kernel.needs_hopper}"
    key = hashlib.sha256(repr((source, target, nvrtc.nvrtcVersion())).encode()).hexdigest()[:32]
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    path = Path(os.environ.get("QKIT_CACHE_DIR") or Path(home, "qkit"), f"{kernel.name}-{key}.cubin")
    with contextlib.suppress(OSError):  # a cached file that fails its checksum is built again
        if (stored := path.read_bytes())[:32] == hashlib.sha256(stored[32:]).digest():
            return stored[32:]
    binary = _compile(source, target)
    with contextlib.suppress(OSError):  # a read-only home costs only a compilation per process
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.write(hashlib.sha256(binary).digest() + binary)
        os.replace(file.name, path)
    return binary


@functools.cache
def load(kernel: Kernel, device: torch.device) -> tuple[Any, Any]:
    """The function and its context."""
    name, card, attribute = kernel.name, cards.card_of(device), driver.CUfunction_attribute
    with torch.cuda.device(device):
        context = _checked(driver.cuDevicePrimaryCtxRetain(_checked(driver.cuDeviceGet(device.index))))
        _checked(driver.cuCtxSetCurrent(context))
        module = _checked(driver.cuModuleLoadData(build(kernel, card)))
        function = _checked(driver.cuModuleGetFunction(module, name.encode()))
        static = _checked(driver.cuFuncGetAttribute(attribute.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function))
        card.check_launch(name, static + kernel.shared_bytes, kernel.pdl, kernel.needs_hopper, kernel.cluster)
        limit = attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        _checked(driver.cuFuncSetAttribute(function, limit, kernel.shared_bytes))
    return function, context


@functools.lru_cache(maxsize=1024)
def _launch_config(kernel: Kernel, grid: tuple[int, int], stream: int) -> Any:
    config, overlap, cluster = driver.CUlaunchConfig(), driver.CUlaunchAttribute(), driver.CUlaunchAttribute()
    config.gridDimX, config.gridDimY, config.gridDimZ = *grid, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = kernel.threads, 1, 1
    config.sharedMemBytes, config.hStream = kernel.shared_bytes, driver.CUstream(stream)
    overlap.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    overlap.value.programmaticStreamSerializationAllowed = 1
    cluster.id, sides = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, cluster.value.clusterDim
    sides.x, sides.y, sides.z = 1, kernel.cluster, 1
    wanted = [overlap] * kernel.pdl + [cluster] * (kernel.cluster > 1)
    config.attrs, config.numAttrs = wanted or [overlap], len(wanted)
    return config


def launch(kernel: Kernel, device: torch.device, grid: tuple[int, int], *arguments: Any) -> None:
    """On the device's current stream. A kernel takes tensors and 64-bit integers, or else the bytes of one struct."""
    pointers: Any
    if type(arguments[0]) is bytes:
        pointers = ctypes.c_char_p(arguments[0])
    else:
        count = len(arguments)
        pointers = (ctypes.c_int64 * (2 * count))()  # the driver wants pointers to the values, which follow them here
        values = ctypes.addressof(pointers) + 8 * count
        pointers[:count] = list(range(values, values + 8 * count, 8))
        pointers[count:] = [a.data_ptr() if isinstance(a, Tensor) else a or 0 for a in arguments]
    function, context = load(kernel, device)
    with contextlib.nullcontext() if current_device() == device.index else torch.cuda.device(device):
        _checked(driver.cuCtxSetCurrent(context))  # a thread that has made no runtime call yet has none
        config = _launch_config(kernel, grid, current_stream(device.index))
        _checked(driver.cuLaunchKernelEx(config, function, ctypes.addressof(pointers), 0))


def aligned(tensor: Tensor) -> Tensor:
    """Contiguous, and on the 16-byte boundary that vector loads need."""
    tensor = tensor.contiguous()
    return tensor.clone() if tensor.data_ptr() % 16 else tensor
