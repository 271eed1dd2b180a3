"""Which kernels a device gets."""

import os

import torch

from ._cpu.library import library, supported_builds
from ._gpu import triton_problem

_KINDS = "trellis search", "trellis matmul", "grouped trellis matmul"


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
    from ._gpu.nvrtc import usable

    if not usable(device):
        return dict.fromkeys(_KINDS, "Triton: NVRTC is missing, or does not support this GPU")
    return dict.fromkeys(_KINDS, "CUDA C++ for the default codes at 2-4 bits, and Triton for what it does not cover")
