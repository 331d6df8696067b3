"""One row of a benchmark that times a whole job, such as a folder of photographs or an epoch."""

import gc
import statistics
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace

from fastcrop.bench.harness.case import Settings, first_line
from fastcrop.bench.harness.timing import Work, wall_seconds
from fastcrop.training.runtime.extras import MissingExtraError

_RUNS, _BUDGET_SECONDS = 5, 10

# A context sets its work up untimed, and lets go of its memory before the next contender runs.
Runner = Work | AbstractContextManager[Work]


@dataclass(frozen=True)
class Job:
    name: str
    count: int  # how many units one run of each contender does
    unit: str  # plural: "photos", "images"
    ours: Runner
    peers: Mapping[str, Runner] = field(default_factory=dict)
    warm_up: bool = True  # one untimed run of each contender first
    remark: Callable[[], str] | None = None  # asked after all have run


@dataclass
class JobResult:
    """Median wall times, in seconds."""

    name: str
    count: int
    unit: str
    ours: float | None = None
    peers: dict[str, float] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    skipped: bool = False  # for want of an extra, which is no failure


def run_job(job: Job, settings: Settings) -> JobResult:
    """A contender that fails becomes a note and no ratio."""
    result = JobResult(job.name, job.count, job.unit)
    try:
        result.ours = _median_seconds(job.ours, job.warm_up, settings)
    except MissingExtraError as error:
        return replace(result, notes=[str(error)], skipped=True)
    except Exception as error:
        result.notes.append(f"fastcrop failed: {first_line(error)}")
        return result
    for name, peer in job.peers.items():
        try:
            result.peers[name] = _median_seconds(peer, job.warm_up, settings)
        except Exception as error:
            result.notes.append(f"{name} did not run: {first_line(error)}")
    if job.remark:
        result.notes.append(job.remark())
    return result


def _median_seconds(runner: Runner, warm_up: bool, settings: Settings) -> float:
    gc.collect()  # a trainer is part of a cycle, and holds its memory until then
    times: list[float] = []
    with runner if isinstance(runner, AbstractContextManager) else nullcontext(runner) as work:
        if warm_up:
            work()
        while len(times) < (1 if settings.quick else _RUNS) and sum(times) < _BUDGET_SECONDS:
            times.append(wall_seconds(work, settings.device))
    return statistics.median(times)
