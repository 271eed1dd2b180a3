"""Which kernels a device gets."""

import importlib.util

import torch

_KINDS = "routing", "dispatch and combine"


def describe_kernels(device: torch.device | str) -> dict[str, str]:
    """For each kind of operation, what runs it on this device, and why."""
    device = torch.device(device)
    if device.type != "cuda":
        return dict.fromkeys(_KINDS, "PyTorch: the kernels are for GPUs")
    if importlib.util.find_spec("triton") is None:
        return dict.fromkeys(_KINDS, "PyTorch, slowly: triton is not installed")
    return dict.fromkeys(_KINDS, "Triton: the GPU's usual path")
