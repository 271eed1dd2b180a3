"""The package's operations, and which kernels a device gets for them."""

from types import ModuleType

import torch

from . import reference
from ._runtime.ops import Operations
from ._runtime.warning import warn_slow
from .factors import factor_order

OPS = Operations(__package__)


def describe_kernels(device: torch.device | str) -> dict[str, str]:
    """For each kind of operation, what runs it on this device, and why."""
    tuned = "CUDA C++ for the bytesum, EXL3, lattice and HYB codes, and Triton for what it does not cover"
    kinds = dict.fromkeys(("trellis search", "trellis matmul", "grouped trellis matmul"), tuned)
    transform = "CUDA C++ for the usual sizes, and Triton for the others"
    return OPS.describe(torch.device(device), kinds | {"Hadamard transform": transform})


def kernels_for(kernels: ModuleType, dtype: torch.dtype, *sizes: int) -> ModuleType:
    """`kernels`, unless the dtype or the size of a transform is one that only the reference has."""
    if kernels is reference or dtype == torch.float64:
        return reference
    for n in sizes:
        if not kernels.transforms(n):
            warn_slow(f"no kernel has the transform of size {n} (its factor has order {factor_order(n)})")
            return reference
    return kernels
