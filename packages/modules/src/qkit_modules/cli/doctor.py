"""What `qkit doctor` prints."""

import platform
from importlib import metadata

import qkit_blockwise
import qkit_codebooks
import qkit_layouts
import qkit_routing
import torch

from .._runtime import cards, native
from ..decoding import ops

_ATTENTION = "CUDA C++ for most 16-bit steps over a long or packed cache; else Triton"


def _version(name: str) -> str:
    try:
        return f"{name} {metadata.version(name)}"
    except metadata.PackageNotFoundError:
        return f"no {name}"


def diagnosis(device: torch.device) -> str:
    versions = ", ".join(map(_version, ("qkit-modules", "torch", "triton", "transformers")))
    name = platform.machine()
    if device.type == "cuda":
        card = cards.card_of(device)
        name = f"{torch.cuda.get_device_name(device)}, {'run as ' * card.emulated}{card.name}"
    kernels: dict[str, str] = {}
    for package in (qkit_codebooks, qkit_blockwise, qkit_layouts, qkit_routing):
        kernels |= package.describe_kernels(device)
    kernels |= ops.OPS.describe(device, {"Decoder's attention": _ATTENTION, "Decoder's norm and gate": None})
    if device.type == "cpu":
        if native.library():
            steps = f"C++, {native.chosen_build()}, in float32: whole blocks run there"
            kernels |= dict.fromkeys(("Decoder's attention", "Decoder's norm and gate"), steps)
        kernels["MXFP4 matmul"] = f"in a layer, NF4's kernel with another table ({kernels['NF4 and FP4 matmul']})"
    lines = [f"Python {platform.python_version()}, {versions}", f"On {device} ({name}):"]
    return "\n".join([*lines, *(f"  {operation:<26}{kernel}" for operation, kernel in kernels.items())])
