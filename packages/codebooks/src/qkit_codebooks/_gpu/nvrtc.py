"""Compiles the `.cu` files on first use, keeps the binaries on disk, and launches them on torch's stream."""

import contextlib
import ctypes
import functools
import hashlib
import os
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from .._checks import warn_slow

T = TypeVar("T")
C_TYPES = {torch.float16: "f16", torch.bfloat16: "bf16", torch.float32: "f32"}


@dataclass(frozen=True)
class Gpu:
    """What the choice of tiles needs to know of a device."""

    arch: int
    processors: int
    shared_bytes: int

    @property
    def overlaps_launches(self) -> bool:
        """Whether it has programmatic dependent launch."""
        return self.arch >= 90


@functools.cache
def gpu_of(device: torch.device) -> Gpu:
    found = torch.cuda.get_device_properties(device)
    return Gpu(10 * found.major + found.minor, found.multi_processor_count, found.shared_memory_per_block_optin)


@dataclass(frozen=True)
class Kernel:
    """One build of a kernel, whose entry point is named after the last of its files."""

    files: tuple[str, ...]
    defines: tuple[tuple[str, int | str], ...]
    threads: int
    shared_bytes: int
    starts_early: bool = False
    this_arch_only: bool = False  # it uses instructions that later architectures dropped

    def __hash__(self) -> int:
        return self._hash

    @functools.cached_property
    def _hash(self) -> int:  # each launch looks a kernel up twice
        return hash((self.files, self.defines))

    def __getitem__(self, name: str) -> int:
        """The value of a numeric define."""
        return int(dict(self.defines)[name])

    def source(self) -> str:
        folder = resources.files(__package__) / "cuda"
        defines = "".join(f"#define {name} {value}\n" for name, value in self.defines)
        return defines + "".join((folder / f"{name}.cu").read_text("utf-8") for name in ("prelude", *self.files))


def _checked(result: tuple[Any, ...]) -> Any:
    if int(result[0]):
        raise RuntimeError(f"a CUDA call failed with {result[0]!r}")
    return result[1] if len(result) == 2 else result[1:]


def _cache_folder() -> Path:
    fallback = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "qkit")
    return Path(os.environ.get("QKIT_CACHE_DIR") or fallback)


def _compile(source: str, options: list[bytes]) -> bytes:
    from cuda.bindings import nvrtc

    program = _checked(nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], []))
    try:
        if int(nvrtc.nvrtcCompileProgram(program, len(options), options)[0]):
            log = b" " * _checked(nvrtc.nvrtcGetProgramLogSize(program))
            nvrtc.nvrtcGetProgramLog(program, log)
            raise RuntimeError(f"NVRTC could not compile a kernel:\n{log.decode()}")
        binary = b" " * _checked(nvrtc.nvrtcGetCUBINSize(program))
        _checked(nvrtc.nvrtcGetCUBIN(program, binary))
        return binary
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def build(kernel: Kernel, arch: int) -> bytes:
    """The kernel's machine code. Needs no GPU. A cached file that fails its checksum is built again."""
    from cuda.bindings import nvrtc

    target = f"sm_{arch}{'a' * kernel.this_arch_only}"
    source, options = kernel.source(), [f"--gpu-architecture={target}".encode(), b"--std=c++17"]
    name = hashlib.sha256(repr((source, options, _checked(nvrtc.nvrtcVersion()))).encode()).hexdigest()
    path = _cache_folder() / f"{kernel.files[-1]}-{name[:32]}.cubin"
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if hashlib.sha256(stored[32:]).digest() == stored[:32]:
            return stored[32:]
    binary = _compile(source, options)
    with contextlib.suppress(OSError):  # a read-only home costs only a compilation per process
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.write(hashlib.sha256(binary).digest() + binary)
        os.replace(file.name, path)
    return binary


@functools.cache
def usable(device: torch.device) -> bool:
    """Whether the CUDA C++ kernels can run here. If a GPU cannot have them, says why, once."""
    if device.type != "cuda":
        return False
    try:
        from cuda.bindings import nvrtc

        supported = _checked(nvrtc.nvrtcGetSupportedArchs())
    except (ImportError, RuntimeError) as error:
        warn_slow(f"NVRTC is not available ({error}), so trellis kernels use their slower Triton forms")
        return False
    arch = gpu_of(device).arch
    if arch < 80 or arch not in supported or torch.version.hip:
        warn_slow(f"the tuned trellis kernels do not support this GPU (sm_{arch}), so their Triton forms are used")
        return False
    return True


@functools.cache
def load(kernel: Kernel, device: torch.device) -> Any:
    """The function and its context. The device must be the current one."""
    from cuda.bindings import driver

    context = _checked(driver.cuDevicePrimaryCtxRetain(_checked(driver.cuDeviceGet(device.index))))
    _checked(driver.cuCtxSetCurrent(context))
    module = _checked(driver.cuModuleLoadData(build(kernel, gpu_of(device).arch)))
    function = _checked(driver.cuModuleGetFunction(module, kernel.files[-1].encode()))
    limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    _checked(driver.cuFuncSetAttribute(function, limit, kernel.shared_bytes))
    return function, context


@functools.lru_cache(maxsize=1024)
def _launch_config(kernel: Kernel, grid: tuple[int, int], stream: int) -> Any:
    from cuda.bindings import driver

    config = driver.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = *grid, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = kernel.threads, 1, 1
    config.sharedMemBytes, config.hStream = kernel.shared_bytes, driver.CUstream(stream)
    if kernel.starts_early:
        early = driver.CUlaunchAttribute()
        early.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        early.value.programmaticStreamSerializationAllowed = 1
        config.attrs, config.numAttrs = [early], 1
    return config


def launch(kernel: Kernel, device: torch.device, grid: tuple[int, int], *arguments: Tensor | int | None) -> None:
    """Launches on the device's current stream. A kernel takes pointers and 64-bit integers, or one struct of them."""
    from cuda.bindings import driver

    count = len(arguments)
    block = (ctypes.c_int64 * (2 * count))()  # the values, then the pointers to them that the driver wants
    start = ctypes.addressof(block)
    block[:count] = [a.data_ptr() if isinstance(a, Tensor) else a or 0 for a in arguments]
    block[count:] = list(range(start, start + 8 * count, 8))
    with contextlib.nullcontext() if torch._C._cuda_getDevice() == device.index else torch.cuda.device(device):
        function, context = load(kernel, device)
        _checked(driver.cuCtxSetCurrent(context))  # a thread that has made no runtime call yet has none
        config = _launch_config(kernel, grid, torch._C._cuda_getCurrentRawStream(device.index))
        _checked(driver.cuLaunchKernelEx(config, function, start + 8 * count, 0))


def aligned(tensor: Tensor) -> Tensor:
    """Contiguous, and on the 16-byte boundary that vector loads need."""
    tensor = tensor.contiguous()
    return tensor.clone() if tensor.data_ptr() % 16 else tensor


def lasting(make: Callable[[], T]) -> T:
    """For tensors that are cached. torch.compile's CUDA graphs claim all that this thread allocates in a warm-up."""
    with ThreadPoolExecutor(1) as helper:
        return helper.submit(make).result()
