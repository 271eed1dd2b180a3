"""Compiles CUDA C++ on first use, keeps the binary on disk, and launches it on torch's stream."""

import contextlib
import ctypes
import functools
import hashlib
import os
import tempfile
from pathlib import Path
from typing import Any

import torch
from cuda.bindings import driver, nvrtc


def _ok(result: tuple[Any, ...]) -> Any:
    if int(result[0]):
        raise RuntimeError(f"a CUDA call failed with {result[0]!r}")
    return result[-1]


def build(source: str, arch: str) -> bytes:
    """Machine code for an `arch` such as "90a". Needs no GPU. A cached file that fails its checksum is built again."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    name = hashlib.sha256(repr((source, arch, nvrtc.nvrtcVersion())).encode()).hexdigest()[:32]
    path = Path(os.environ.get("QKIT_CACHE_DIR") or Path(home, "qkit"), f"{name}.cubin")
    with contextlib.suppress(OSError):
        if (stored := path.read_bytes())[:32] == hashlib.sha256(stored[32:]).digest():
            return stored[32:]
    program = _ok(nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], []))
    if int(nvrtc.nvrtcCompileProgram(program, 2, [f"-arch=sm_{arch}".encode(), b"--std=c++17"])[0]):
        nvrtc.nvrtcGetProgramLog(program, log := b" " * _ok(nvrtc.nvrtcGetProgramLogSize(program)))
        raise RuntimeError(f"NVRTC could not compile a kernel:\n{log.decode()}")
    _ok(nvrtc.nvrtcGetCUBIN(program, binary := b" " * _ok(nvrtc.nvrtcGetCUBINSize(program))))
    nvrtc.nvrtcDestroyProgram(program)
    with contextlib.suppress(OSError):  # a read-only home costs only a compilation per process
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.write(hashlib.sha256(binary).digest() + binary)
        os.replace(file.name, path)
    return binary


class Kernel:
    """A function loaded on one device. Its only parameter is a struct; if `early`, it must `griddepcontrol.wait`."""

    def __init__(self, binary: bytes, name: str, device: int, threads: int, shared_bytes: int, early: bool) -> None:
        self.device, self.context = device, _ok(driver.cuDevicePrimaryCtxRetain(_ok(driver.cuDeviceGet(device))))
        with torch.cuda.device(device):
            _ok(driver.cuCtxSetCurrent(self.context))
            self.function = _ok(driver.cuModuleGetFunction(_ok(driver.cuModuleLoadData(binary)), name.encode()))
            limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            _ok(driver.cuFuncSetAttribute(self.function, limit, shared_bytes))
        self.shape = threads, shared_bytes, early

    def __call__(self, blocks: int, parameter: bytes) -> None:
        pointer = ctypes.c_char_p(parameter)
        with contextlib.nullcontext() if torch._C._cuda_getDevice() == self.device else torch.cuda.device(self.device):
            _ok(driver.cuCtxSetCurrent(self.context))  # a thread that has made no runtime call yet has none
            config = _config(blocks, torch._C._cuda_getCurrentRawStream(self.device), *self.shape)
            _ok(driver.cuLaunchKernelEx(config, self.function, ctypes.addressof(pointer), 0))


@functools.lru_cache(maxsize=1024)
def _config(blocks: int, stream: int, threads: int, shared_bytes: int, early: bool) -> Any:
    config, overlap = driver.CUlaunchConfig(), driver.CUlaunchAttribute()
    config.gridDimX, config.gridDimY, config.gridDimZ, config.hStream = blocks, 1, 1, driver.CUstream(stream)
    config.blockDimX, config.blockDimY, config.blockDimZ, config.sharedMemBytes = threads, 1, 1, shared_bytes
    overlap.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    overlap.value.programmaticStreamSerializationAllowed = 1
    config.attrs, config.numAttrs = [overlap], int(early)
    return config
