"""The package's operations, and which kernels a device gets for them."""

import torch

from ._runtime.ops import Operations

OPS = Operations(__package__)


def describe_kernels(device: torch.device | str) -> dict[str, str]:
    """For each kind of operation, what runs it on this device, and why."""
    return OPS.describe(torch.device(device), dict.fromkeys(("routing", "dispatch and combine")))
