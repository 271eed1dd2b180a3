"""The private parts of torch and Triton that qkit leans on. Tested on torch 2.11 to 2.16 and Triton 3.6 to 3.9."""

import operator
from typing import Any

import torch


def private(path: str, owner: Any = torch, tested: str = "torch 2.11 to 2.16") -> Any:
    """The function at a dotted path. If it has gone, calling it says so, since many programs never need it."""

    def missing(*arguments: Any, **options: Any) -> Any:
        raise ImportError(f"qkit needs {owner.__name__}.{path}, which this version lacks: it was tested on {tested}")

    try:
        return operator.attrgetter(path)(owner)
    except AttributeError:
        return missing


# The public forms of these three take longer than a small kernel runs.
current_device = private("_C._cuda_getDevice")
current_stream = private("_C._cuda_getCurrentRawStream")
any_autocast = private("_C._is_any_autocast_enabled")
assert_async = private("_assert_async")
int_mm = private("_int_mm")
without_dynamo = private("_disable_dynamo")
_WATCHERS = [
    private("_C._len_torch_dispatch_stack"),
    private("_C._is_torch_function_mode_enabled"),
    private("_C._are_functorch_transforms_active"),
    private("_C._is_tracing"),
    private("_C._autograd._profiler_enabled"),
]


def is_watched() -> bool:
    """Whether a mode, a transform, a tracer or the profiler expects to see every op that this thread calls."""
    return any(map(operator.call, _WATCHERS)) or torch.autograd.forward_ad._current_level >= 0


def run_compiled(compiled: Any, programs: int, device: int, *arguments: Any) -> None:
    """Launches a kernel that Triton has built, with no search for the build and no launch hooks."""
    stream = current_stream(device)
    compiled.run(programs, 1, 1, stream, compiled.function, compiled.packed_metadata, None, None, None, *arguments)
