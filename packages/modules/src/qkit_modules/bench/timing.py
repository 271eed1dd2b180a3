"""The clocks. A sampler is a function that times one short turn and returns seconds per call, once or several times."""

import contextlib
import itertools
import math
import time
import warnings
from collections.abc import Callable, Iterator

import torch

from .cases import Contender

Sampler = Callable[[], list[float]]

ROTATION_BYTES = 400 << 20  # far more than a GPU's L2 cache holds
_GRAPH_CALLS = 4, 256  # the fewest and the most. A graph of short calls needs many to hide its own launch
_REPLAYS = 5
_TURN_SECONDS = 0.01  # by the clock: long enough to hide the closing wait for the GPU


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def rotation(moved: float | None) -> tuple[int, int]:
    """How many copies of the weights a graph goes through, and how many calls it makes, if a call moves these bytes."""
    copies = min(max(math.ceil(ROTATION_BYTES / moved), 2), _GRAPH_CALLS[1]) if moved else _GRAPH_CALLS[0]
    return copies, copies * math.ceil(_GRAPH_CALLS[0] / copies)


def _operands(contender: Contender, copies: int) -> list[tuple[object, ...]]:
    return [(contender["weights"](),) for _ in range(copies)] if "weights" in contender else [()]


def clock_sampler(contender: Contender, device: torch.device) -> Sampler:
    """Wall time, Python included, on one copy of the weights."""
    run, (operand,) = contender["run"], _operands(contender, 1)

    def seconds(calls: int) -> float:
        synchronize(device)
        start = time.perf_counter()
        for _ in range(calls):
            run(*operand)
        synchronize(device)
        return (time.perf_counter() - start) / calls

    first = seconds(1)  # which may prepare something, so a short call is measured again
    calls = math.ceil(_TURN_SECONDS / max(seconds(1), 1e-6)) if first < 5 * _TURN_SECONDS else 1
    return lambda: [seconds(calls)]


@contextlib.contextmanager
def _capture(graph: torch.cuda.CUDAGraph) -> Iterator[None]:
    """A failed capture leaves its stream current and the random generator capturing, which would fail later cases."""
    stream = torch.cuda.current_stream()
    try:
        with torch.cuda.graph(graph):
            yield
    except Exception:
        torch.cuda.set_stream(stream)
        empty = torch.cuda.graph(torch.cuda.CUDAGraph(), stream=torch.cuda.Stream())
        with contextlib.suppress(RuntimeError), warnings.catch_warnings(action="ignore"), empty:
            pass  # a capture that ends well resets the generator
        torch.cuda.set_stream(stream)
        raise


class GraphSampler:
    """Replays of a CUDA graph that calls the contender on each copy of its weights in turn."""

    def __init__(self, contender: Contender) -> None:
        copies, self.calls = rotation(contender["bytes"])
        self.operands, self.graph = _operands(contender, copies), torch.cuda.CUDAGraph()  # the graph holds no tensor
        for operand in self.operands:  # what a copy prepares on first use must stay out of the graph
            contender["run"](*operand)
        with _capture(self.graph):
            for operand in itertools.islice(itertools.cycle(self.operands), self.calls):
                contender["run"](*operand)

    def __call__(self) -> list[float]:
        events = [torch.cuda.Event(enable_timing=True) for _ in range(_REPLAYS + 1)]
        for event in events:  # the first replay is not timed: it lets the host get ahead
            self.graph.replay()
            event.record()
        torch.cuda.synchronize()
        return [start.elapsed_time(end) / 1e3 / self.calls for start, end in itertools.pairwise(events)]


def sampler(contender: Contender, device: torch.device, eager: bool) -> Sampler:
    return GraphSampler(contender) if device.type == "cuda" and not eager else clock_sampler(contender, device)
