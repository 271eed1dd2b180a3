"""The package's operations, and which kernels a device gets for them."""

import torch

from ._runtime import cards
from ._runtime.ops import Operations

OPS = Operations(__package__)


def describe_kernels(device: torch.device | str) -> dict[str, str]:
    """For each kind of operation, what runs it on this device, and why."""
    is_hopper = cards.card_of(device := torch.device(device)).is_hopper
    matmul = "CUDA C++: this is a Hopper GPU; Triton if K is not a multiple of 32"
    matmul = matmul if is_hopper else "Triton: the tuned kernel needs a Hopper GPU"
    return OPS.describe(device, {"MXFP4 matmul": matmul, "MX quantize and swizzle": None})
