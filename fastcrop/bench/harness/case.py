"""One row of a benchmark: the same work done by fastcrop and by each peer."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from fastcrop.bench.harness.machine import Limits
from fastcrop.bench.harness.swapping import environment
from fastcrop.bench.harness.timing import median_seconds, peak_bytes, replay_seconds
from fastcrop.ops.backends import Backends
from fastcrop.testing import TOLERANCE, relative_error


@dataclass(frozen=True)
class Settings:
    device: torch.device
    dtype: torch.dtype
    quick: bool

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def budget(self) -> float:
        """Seconds for each measurement. A GPU's runs are shorter and steadier."""
        return 0.1 if self.on_gpu else 0.25 if self.quick else 1.5

    def autocast(self) -> torch.autocast:
        # Its cache of cast weights cannot be captured in a CUDA graph.
        enabled = self.dtype != torch.float32
        return torch.autocast(self.device.type, self.dtype, enabled=enabled, cache_enabled=False)


@dataclass(frozen=True)
class Contender:
    work: Callable[[], Tensor]  # returns the output, so that the contenders can be compared
    replayable: bool = True  # False for a Python loop over steps, whose graph would be enormous
    environment: Mapping[str, str] = field(default_factory=dict)  # set while it is measured


@dataclass(frozen=True)
class Case:
    name: str
    backward: bool
    backends: Backends
    ours: Contender
    peers: Mapping[str, Contender]
    moved_bytes: int  # inputs and outputs, once each
    flops: int
    remark: Callable[[], str] | None = None
    dtype: torch.dtype | None = None  # if not that of the settings


@dataclass(frozen=True)
class Measurement:
    seconds: float
    replay_seconds: float | None
    peak_bytes: int | None


@dataclass
class Result:
    name: str
    backward: bool
    floor_seconds: float
    backend: str | None = None
    ours: Measurement | None = None
    peers: dict[str, Measurement] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def differentiated(
    function: Callable[..., Tensor], inputs: Mapping[str, Tensor], wanted: list[Tensor], settings: Settings
) -> Callable[[], Tensor]:
    """Work that calls `function(**inputs)` and, unless `wanted` is empty, takes those gradients."""
    grad_output: Tensor | None = None

    def work() -> Tensor:
        nonlocal grad_output
        with torch.set_grad_enabled(bool(wanted)), settings.autocast():
            output = function(**inputs)
        if wanted:
            if grad_output is None:
                grad_output = torch.randn_like(output)
            torch.autograd.grad(output, wanted, grad_output)
        return output.detach()

    return work


def in_bf16(
    build: Callable[[Any, Settings], Case], rows: Iterable[Any], settings: Settings
) -> Iterator[Case]:
    """The rows that a full run in fp32 on a CPU repeats in bf16."""
    if not (settings.on_gpu or settings.quick) and settings.dtype == torch.float32:
        for row in rows:
            case = build(row, replace(settings, dtype=torch.bfloat16))
            yield replace(case, name=f"{case.name}, bf16", dtype=torch.bfloat16)


def run_case(case: Case, settings: Settings, limits: Limits) -> Result:
    """A contender that fails, or a peer that computes something else, becomes a note and no ratio."""
    settings = replace(settings, dtype=case.dtype or settings.dtype)
    result = Result(case.name, case.backward, limits.floor(case.moved_bytes, case.flops))
    try:
        expected, result.ours = _measure(case.ours, settings)
    except Exception as error:
        result.notes.append(f"fastcrop failed: {first_line(error)}")
        return result
    result.backend = case.backends.in_use(settings.device, settings.dtype)
    if case.remark:
        result.notes.append(case.remark())
    fallbacks = set(case.backends.candidates(settings.device, settings.dtype)) - {result.backend, "reference"}
    own = {
        f"fastcrop {name}": replace(case.ours, environment={"FASTCROP_BACKEND": name}) for name in fallbacks
    }
    for name, peer in {**case.peers, **own}.items():
        try:
            output, measurement = _measure(peer, settings)
        except Exception as error:
            result.notes.append(f"{name} did not run: {first_line(error)}")
            continue
        if (difference := relative_error(output, expected)) <= 10 * TOLERANCE[settings.dtype]:
            result.peers[name] = measurement
        else:
            result.notes.append(f"{name} differs from fastcrop by {difference:.1e}")
    return result


def _measure(contender: Contender, settings: Settings) -> tuple[Tensor, Measurement]:
    work, device, budget = contender.work, settings.device, settings.budget
    with environment(contender.environment):
        output = work()  # compiles and warms up
        seconds = median_seconds(work, device, budget)
        # On a CPU the profiler's records fragment the heap, and a long Python loop can exhaust the machine.
        safe = settings.on_gpu or contender.replayable or seconds < 1
        memory = peak_bytes(work, device) if safe else None
        replay = replay_seconds(work, device, budget) if settings.on_gpu and contender.replayable else None
    return output, Measurement(seconds, replay, memory)


def first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0]
