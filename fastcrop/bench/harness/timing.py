"""Measuring a function's time and memory."""

import os
import statistics
import time
from collections.abc import Callable
from itertools import accumulate

import torch
from torch.autograd.profiler import profile

Work = Callable[[], object]

_PAST_ANY_CACHE = 2**28  # bytes


def median_seconds(work: Work, device: torch.device, budget: float) -> float:
    """Median wall time of work that has been warmed up, from about `budget` seconds of runs.

    It runs at least three times, unless a single run takes several budgets and over a second.
    """
    times = [wall_seconds(work, device)]
    if times[0] > max(4 * budget, 1):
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
    """Median device time, by events around replays of a CUDA graph that each start with a cold cache."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        work()  # libraries set up a workspace for each stream, which must not happen in the capture
    with torch.cuda.graph(graph, stream=stream):
        work()
    filler = torch.ones(_PAST_ANY_CACHE // 4, device=device)

    def replay() -> tuple[torch.cuda.Event, torch.cuda.Event]:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        filler.sum()  # writing would leave the work a dirty cache; the host also gets ahead meanwhile
        start.record()
        graph.replay()
        end.record()
        return start, end

    replay()  # the first uploads the graph
    replays = [replay() for _ in range(min(max(int(budget / wall_seconds(replay, device)), 5), 200))]
    torch.cuda.synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in replays) / 1e3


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
