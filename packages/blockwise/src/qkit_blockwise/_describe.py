"""Which kernels a device gets."""

import os

import torch

from ._cpu.library import library, supported_builds
from ._ops import triton_problem

_KINDS = "NF4 and FP4 matmul", "blockwise quantize", "optimizer step"


def describe_kernels(device: torch.device | str) -> dict[str, str]:
    """For each kind of operation, what runs it on this device, and why."""
    device = torch.device(device)
    if device.type == "cpu" and (builds := supported_builds()):
        asked = os.environ.get("QKIT_CPU_BUILD") if library() else None
        why = "QKIT_CPU_BUILD names it" if asked else "the best build that this processor runs"
        return dict.fromkeys(_KINDS, f"C++, {asked or builds[-1]}: {why}")
    if device.type == "cpu":
        return dict.fromkeys(_KINDS, "PyTorch, slowly: the package was installed without a C++ compiler")
    if device.type != "cuda":
        return dict.fromkeys(_KINDS, f"PyTorch: there are no kernels for {device.type} devices")
    if problem := triton_problem():
        return dict.fromkeys(_KINDS, f"PyTorch, slowly: {problem}")
    from ._gpu.cuda.matmul import _gpu

    tuned = "CUDA C++ for 16-bit input and small batches or experts; else Triton, or decoding for cuBLAS"
    matmul = tuned if _gpu(device) else "Triton, or decoding for cuBLAS: NVRTC is missing, or does not support this GPU"
    return dict.fromkeys(_KINDS, "Triton: the GPU's usual path") | {_KINDS[0]: matmul}
