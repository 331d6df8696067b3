"""Measuring a function's time and memory."""

import os
import statistics
import time
from collections.abc import Callable
from itertools import accumulate

import torch
from torch.autograd.profiler import profile

Work = Callable[[], object]


def median_seconds(work: Work, device: torch.device, budget: float) -> float:
    """Median wall time of work that has been warmed up, from about `budget` seconds of runs.

    It runs at least three times, unless a single run takes several budgets.
    """
    times = [wall_seconds(work, device)]
    if times[0] > 4 * budget:
        return times[0]
    # Short GPU work is timed in bursts, so that waiting for the device is not what is measured.
    burst = max(1, int(2e-3 / times[0])) if device.type == "cuda" else 1
    deadline = time.perf_counter() + budget
    while len(times) < 3 or time.perf_counter() < deadline:
        times.append(wall_seconds(work, device, burst))
    return statistics.median(times)


def best_seconds(work: Work, device: torch.device, runs: int) -> float:
    return min(wall_seconds(work, device, 10 if device.type == "cuda" else 1) for _ in range(runs))


def wall_seconds(work: Work, device: torch.device, repeats: int = 1) -> float:
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        work()
    synchronize()
    return (time.perf_counter() - start) / repeats


def replay_seconds(work: Work, device: torch.device, budget: float) -> float:
    """Device time alone: the work is captured in a CUDA graph, and that is replayed."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    return median_seconds(graph.replay, device, budget)


def peak_bytes(work: Work, device: torch.device) -> int:
    """The most memory that the work holds at once in tensors, beyond what was held before it."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return torch.cuda.max_memory_allocated() - before
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler logs every start and stop
    with profile(profile_memory=True, use_kineto=True) as recording:
        work()
    assert recording.kineto_results is not None
    changes = [
        (e.start_ns(), e.nbytes()) for e in recording.kineto_results.events() if e.name() == "[memory]"
    ]
    return max(accumulate(size for _, size in sorted(changes)), default=0)
