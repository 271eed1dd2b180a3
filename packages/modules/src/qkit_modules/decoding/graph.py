"""Replays a decoding step as a CUDA graph."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._runtime.warning import warn_slow_again

_TRIES = 2  # a first call may wait for the GPU only to set something up


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all graphs, since cuBLAS keeps a workspace for each stream that it has seen."""
    return torch.cuda.Stream(device)


def _watched(step: Callable[[Tensor], Tensor], x: Tensor) -> tuple[Tensor, bool]:
    """The result, and whether the host waited for the GPU, which a graph cannot do."""
    usual = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", "(?i).*synchroniz")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            y = step(x)
        finally:
            torch.cuda.set_sync_debug_mode(usual)
    for other in caught:
        if "synchroniz" not in str(other.message).lower():
            warnings.warn_explicit(other.message, other.category, other.filename, other.lineno)
    return y, any("called a synchronizing" in str(each.message) for each in caught)


class Replayed:
    """`step`, on inputs of one shape. Its state must be in tensors, and a result lasts only until the next call.

    Args:
        pool: Memory that it shares with other graphs, so that a call of any of them ends its result.
        plain_calls: How many calls run before one is captured.
    """

    def __init__(self, step: Callable[[Tensor], Tensor], pool: Any = None, plain_calls: int = 0) -> None:
        self.step, self.pool, self.tries = step, pool, -plain_calls
        self.captured: tuple[torch.cuda.CUDAGraph, Tensor, Tensor] | None = None

    def __call__(self, x: Tensor) -> Tensor:
        if self.captured:
            graph, source, result = self.captured
            source.copy_(x)
            graph.replay()
            return result
        if not x.is_cuda or not 0 <= self.tries < _TRIES:
            self.tries += self.tries < 0
            return self.step(x)
        y, waited = _watched(self.step, x)
        self.tries += 1
        if not waited:  # capturing runs nothing, so the state stays as that call left it
            graph, source = torch.cuda.CUDAGraph(), x.clone()
            with torch.cuda.graph(graph, self.pool, _capture_stream(x.device), capture_error_mode="thread_local"):
                result = self.step(source)
            self.captured = graph, source, result
        elif self.tries == _TRIES:
            warn_slow_again("this model's step waits for the GPU, so it generates without a CUDA graph")
        return y
