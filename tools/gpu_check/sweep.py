"""Items that check each candidate configuration and time it beside the shipped one."""

from collections import Counter
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import pytest
import torch
from torch import Tensor
from torch.profiler import profile

from fastcrop.bench.harness.timing import replay_seconds, wall_seconds
from tests.numerics import TOLERANCE, assert_all_close
from tools.gpu_check.candidates import TUNED_SHAPES, Candidate, candidates, trying
from tools.gpu_check.workloads import DEVICE, REHEARSING, Shape, Step, shrunk, step

Recorder = Callable[[str, Any], None]

_BUDGET = 0.03  # seconds for each timing
_SHAPES = [(operator, shape) for operator, shapes in TUNED_SHAPES.items() for shape in shapes]
_TRIALS = [(*where, candidate) for where in _SHAPES for candidate in candidates(*where)]


def _label(value: object) -> str:
    return "x".join(map(str, value)) if type(value) is tuple else str(value)


def _each(trials: list[tuple[str, Shape, Candidate]]) -> pytest.MarkDecorator:
    return pytest.mark.parametrize(("operator", "shape", "candidate"), trials, ids=_label)


@lru_cache(maxsize=1)
def _shipped(operator: str, shape: Shape) -> tuple[Step, dict[str, Tensor]]:
    work = step(operator, shrunk(operator, shape) if REHEARSING else shape, "triton")
    return work, work()


def _seconds(work: Step) -> float:
    return wall_seconds(work, DEVICE) if REHEARSING else replay_seconds(work, DEVICE, _BUDGET)


def _assert_same(actual: dict[str, Tensor], expected: dict[str, Tensor]) -> None:
    assert_all_close(actual, expected, 0 if "matches" in expected else TOLERANCE[torch.bfloat16])


# Shapes take turns, or every worker would begin by compiling the same shipped kernels.
@_each(sorted(_TRIALS, key=lambda trial: list(candidates(*trial[:2])).index(trial[2])))
def test_candidate_is_right(operator: str, shape: Shape, candidate: Candidate) -> None:
    """Against float64, on a small shape. This also compiles it."""
    small = shrunk(operator, shape)
    with trying(operator, candidate):
        actual = step(operator, small, "triton")()
    _assert_same(actual, step(operator, small, "reference")())


@_each(_TRIALS)
def test_candidate_speed(
    operator: str, shape: Shape, candidate: Candidate, record_property: Recorder
) -> None:
    """The shipped configuration is timed again each time, so that a drifting clock favours neither."""
    work, expected = _shipped(operator, shape)
    with trying(operator, candidate):
        _assert_same(work(), expected)
        seconds = _seconds(work)
    figures = {
        "shape": f"{operator} {_label(shape)}",
        "choice": candidate.choice,
        "value": str(candidate).partition("=")[2],
    }
    record_property("candidate", figures | {"seconds": seconds, "speed_up": _seconds(work) / seconds})


@pytest.mark.parametrize(("operator", "shape"), _SHAPES, ids=_label)
def test_profile(operator: str, shape: Shape, record_property: Recorder) -> None:
    """Last, because the profiler slows the launches that follow it."""
    work, microseconds = _shipped(operator, shape)[0], Counter[str]()
    with profile() as recording:
        wall_seconds(work, DEVICE)
    for event in recording.events():
        if event.device_type.name == DEVICE.type.upper():
            microseconds[event.name[:80]] += event.time_range.elapsed_us()
    assert microseconds
    record_property("kernel_microseconds", dict(microseconds.most_common(12)))
