"""Timing a list of calls, each on its own cold data."""

import statistics
import time
from collections.abc import Callable, Sequence

import torch

REPLAYS = 7

#: Lets the GPU's clocks recover from the work before, so that the order of cells does not matter.
REST_S = 0.05


def microseconds_per_call(calls: Sequence[Callable[[], object]], device: torch.device) -> float:
    """The median of REPLAYS runs of all `calls`: as one CUDA graph, or one by one on the CPU."""
    calls[0]()
    measure = _graph_timer(calls) if device.type == "cuda" else _host_timer(calls)
    return statistics.median(measure() for _ in range(REPLAYS)) / len(calls)


def _graph_timer(calls: Sequence[Callable[[], object]]) -> Callable[[], float]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in calls:
            call()
    graph.replay()
    torch.cuda.synchronize()
    time.sleep(REST_S)
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))

    def measure() -> float:
        # Busy for about 50 us, so that the graph is queued before the clock starts.
        torch.cuda._sleep(100_000)
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) * 1e3

    return measure


def _host_timer(calls: Sequence[Callable[[], object]]) -> Callable[[], float]:
    def measure() -> float:
        start = time.perf_counter()
        for call in calls:
            call()
        return (time.perf_counter() - start) * 1e6

    return measure
