"""The package's operations, and which kernels a device gets for them."""

import torch

from ._runtime.ops import Operations

OPS = Operations(__package__)


def describe_kernels(device: torch.device | str) -> dict[str, str]:
    """For each kind of operation, what runs it on this device, and why."""
    matmul = "CUDA C++ for 16-bit input with some hundred rows at most, or experts; else Triton, or decoding for cuBLAS"
    others = dict.fromkeys(("int8 matmul", "blockwise quantize", "optimizer step"))
    return OPS.describe(torch.device(device), {"NF4 and FP4 matmul": matmul} | others)
