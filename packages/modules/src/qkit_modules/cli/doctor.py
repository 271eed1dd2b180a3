"""What `qkit doctor` prints."""

import platform
import warnings
from importlib import metadata

import qkit_blockwise
import qkit_codebooks
import qkit_layouts
import qkit_routing
import torch


def _version(name: str) -> str:
    try:
        return f"{name} {metadata.version(name)}"
    except metadata.PackageNotFoundError:
        return f"no {name}"


def diagnosis(device: torch.device) -> str:
    versions = ", ".join(map(_version, ("qkit-modules", "torch", "triton", "transformers")))
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else platform.machine()
    lines = [f"Python {platform.python_version()}, {versions}", f"On {device} ({name}):"]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        kernels: dict[str, str] = {}
        for package in (qkit_codebooks, qkit_blockwise, qkit_layouts, qkit_routing):
            kernels |= package.describe_kernels(device)
    if device.type == "cpu":
        kernels["MXFP4 matmul"] = f"in a layer, NF4's kernel with another table ({kernels['NF4 and FP4 matmul']})"
    lines += [f"  {operation:<26}{kernel}" for operation, kernel in kernels.items()]
    return "\n".join([*lines, *(f"Warning: {warning.message}" for warning in caught)])
