"""Random values in the dtype that a model has on the device."""

import torch


def randn(device, *shape):
    return torch.randn(shape, device=device, dtype=torch.bfloat16 if device.type == "cuda" else torch.float32)
