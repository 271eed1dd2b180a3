"""How the benchmarks time and check."""

import itertools
import statistics
import time

import torch

ROTATION_BYTES = 400 << 20  # far more than a GPU's L2 cache holds


def copies(tensor):
    """Enough copies of a weight that none is still in cache when its turn comes again."""
    return [tensor.clone() for _ in range(max(-(-ROTATION_BYTES // tensor.nbytes), 2))]


def graph_us(run, weights):
    """Median µs per call, over replays of a CUDA graph that calls `run` on each weight in turn."""
    run(weights[0])
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for weight in weights:
            run(weight)
    events = [torch.cuda.Event(enable_timing=True) for _ in range(16)]
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    return statistics.median(a.elapsed_time(b) for a, b in itertools.pairwise(events)) * 1e3 / len(weights)


def wall_seconds(run, repeats=5, calls=1):
    """Median seconds per call on the clock, after one call to warm up."""
    times = []
    for _ in range(repeats + 1):
        start = time.perf_counter()
        for _ in range(calls):
            run()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        times.append((time.perf_counter() - start) / calls)
    return statistics.median(times[1:])


def check(got, want, tolerance):
    error = ((got.float() - want.float()).norm() / want.float().norm()).item()
    assert error <= tolerance, f"relative error {error} exceeds {tolerance}"


def table(*headings):
    print("\n| " + " | ".join(headings) + " |\n|" + " --- |" * len(headings))


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
