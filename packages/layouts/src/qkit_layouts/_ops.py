"""The package's operations, and which kernels a device gets for them."""

import torch

from ._runtime.ops import Operations

OPS = Operations(__package__)


def describe_kernels(device: torch.device | str) -> dict[str, str]:
    """For each kind of operation, what runs it on this device, and why."""
    matmul = "CUDA C++; Triton if K is not a multiple of 32"
    return OPS.describe(torch.device(device), {"MXFP4 matmul": matmul, "MX quantize and swizzle": None})
