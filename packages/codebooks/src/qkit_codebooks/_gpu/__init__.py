"""The GPU kernels: tuned CUDA C++ where it covers the code, and Triton for everything."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")


def outside_graph_pools(make: Callable[[], T]) -> T:
    """For tensors that are cached. torch.compile's CUDA graphs claim all that this thread allocates in a warm-up."""
    with ThreadPoolExecutor(1) as helper:
        return helper.submit(make).result()
