"""Items that run `fastcrop tune`'s sweep one shape at a time, and keep its figures instead of its winners."""

from collections import Counter

from torch.profiler import profile

from fastcrop.bench.harness.timing import replay_seconds, wall_seconds
from fastcrop.bench.operators import Shape, Work
from fastcrop.bench.tuning.sweep import BUDGET, try_candidates
from fastcrop.bench.tuning.workloads import PUBLISHED_SHAPES, workload
from tools.gpu_check.settings import DEVICE, REHEARSING, SETTINGS, Recorder, each_call

_each_shape = each_call([(name, shape) for name, shapes in PUBLISHED_SHAPES.items() for shape in shapes])


def _seconds(work: Work) -> float:
    return wall_seconds(work, DEVICE) if REHEARSING else replay_seconds(work, DEVICE, BUDGET)


@_each_shape
def test_candidates_are_right(operator: str, shape: Shape) -> None:
    """This also compiles them, while there are cores to share that."""
    assert try_candidates(workload(operator, shape, SETTINGS.dtype), DEVICE, lambda _: 1.0).rejected == {}


@_each_shape
def test_candidates_speed(operator: str, shape: Shape, record_property: Recorder) -> None:
    found = try_candidates(workload(operator, shape, SETTINGS.dtype), DEVICE, _seconds)
    speed_ups = [[*choice, speed_up] for choice, speed_up in found.speed_ups.items()]
    record_property("sweep", {"shape": str(found.workload), "speed_ups": speed_ups})
    assert found.rejected == {}


@_each_shape
def test_profile(operator: str, shape: Shape, record_property: Recorder) -> None:
    """Last, because the profiler slows the launches that follow it."""
    work, microseconds = workload(operator, shape, SETTINGS.dtype).prepare(DEVICE), Counter[str]()
    work()
    with profile() as recording:
        wall_seconds(work, DEVICE)
    for event in recording.events():
        if event.device_type.name == DEVICE.type.upper():
            microseconds[event.name[:80]] += event.time_range.elapsed_us()
    assert microseconds
    record_property("kernel_microseconds", dict(microseconds.most_common(12)))
