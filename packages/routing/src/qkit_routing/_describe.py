"""Which kernels a device gets."""

import torch

from ._ops import triton_problem

_KINDS = "routing", "dispatch and combine"


def describe_kernels(device: torch.device | str) -> dict[str, str]:
    """For each kind of operation, what runs it on this device, and why."""
    device = torch.device(device)
    if device.type != "cuda":
        return dict.fromkeys(_KINDS, "PyTorch: the kernels are for GPUs")
    if problem := triton_problem():
        return dict.fromkeys(_KINDS, f"PyTorch, slowly: {problem}")
    return dict.fromkeys(_KINDS, "Triton: the GPU's usual path")
