"""Which kernels a device gets."""

import torch

from ._ops import triton_problem

_KINDS = "MXFP4 matmul", "MX quantize and swizzle"


def describe_kernels(device: torch.device | str) -> dict[str, str]:
    """For each kind of operation, what runs it on this device, and why."""
    device = torch.device(device)
    if device.type != "cuda":
        return dict.fromkeys(_KINDS, "PyTorch: the kernels are for GPUs")
    if problem := triton_problem():
        return dict.fromkeys(_KINDS, f"PyTorch, slowly: {problem}")
    from ._gpu.cuda.matmul import processors

    tuned = "CUDA C++: this is a Hopper GPU; Triton if K is not a multiple of 32"
    matmul = tuned if processors(device) else "Triton: the tuned kernel needs a Hopper GPU and NVRTC"
    return dict(zip(_KINDS, (matmul, "Triton: the GPU's usual path"), strict=True))
