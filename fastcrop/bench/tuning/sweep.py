"""Timing one candidate at a time beside the defaults, and choosing the winners."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from statistics import geometric_mean

import torch

from fastcrop.bench.harness.case import first_line
from fastcrop.bench.harness.swapping import environment
from fastcrop.bench.operators import OPERATORS, Results, Work
from fastcrop.bench.tuning.workloads import Workload
from fastcrop.ops.preferences import keep_preference
from fastcrop.testing import TOLERANCE, worst_error
from fastcrop.triton_kernels.choice.self_check import watching_decisions
from fastcrop.triton_kernels.choice.winners import Trial, keep_winners, trying

Timer = Callable[[Work], float]

BUDGET = 0.03  # seconds for each timing
_WORTH_KEEPING = 1.03  # a smaller speed-up may be noise
_NO_SLOWER = 0.98


@dataclass
class Findings:
    """About one workload. A question is a `tunable` function with its arguments."""

    workload: Workload
    questions: dict[str, list[str]] = field(default_factory=dict)  # with their candidates, default first
    speed_ups: dict[tuple[str, str], float] = field(default_factory=dict)  # by question and candidate
    seconds: dict[str, float] = field(default_factory=dict)  # by "default", "tuned" and "cuda"
    rejected: dict[str, str] = field(default_factory=dict)  # why, by what was tried


@dataclass
class Tuning:
    findings: list[Findings]
    winners: dict[str, str]
    cuda_is_faster: dict[tuple[str, torch.dtype], bool]  # by operator and dtype

    def keep(self) -> None:
        keep_winners(self.winners, {question for found in self.findings for question in found.questions})
        for (operator, dtype), faster in self.cuda_is_faster.items():
            keep_preference(operator, dtype, faster)


def tune(
    workloads: Sequence[Workload], device: torch.device, timer: Timer, on_step: Callable[[str], None]
) -> Tuning:
    """`on_step` is told before each of the two passes over each workload."""
    findings = []
    for workload in workloads:
        on_step(str(workload))
        findings.append(try_candidates(workload, device, timer))
    winners = _best(findings)
    for found in findings:
        on_step(f"{found.workload}, with the winners")
        _try_winners_and_backends(found, winners, device, timer)
    for found in findings:  # each won alone, but together they may do worse
        if found.seconds.get("default", 0) / found.seconds.get("tuned", torch.inf) < _NO_SLOWER:
            winners = {
                question: winner for question, winner in winners.items() if question not in found.questions
            }
    return Tuning(findings, winners, _compare_backends(findings))


def try_candidates(workload: Workload, device: torch.device, timer: Timer) -> Findings:
    found = Findings(workload)
    with _noting_failure(found, "the defaults"):
        work = workload.prepare(device)
        with _running({}):
            work()  # the self-check asks questions of its own, but only the first time
        with _running({}) as trial:
            expected = work()
        found.questions = trial.questions
        for question, (_, *others) in found.questions.items():
            for candidate in others:
                with _noting_failure(found, f"{question} = {candidate}"):
                    seconds = _time(workload, work, expected, timer, {question: candidate})
                    with _running({}):  # again each time, so that a drifting clock favours neither
                        work()
                        found.speed_ups[question, candidate] = timer(work) / seconds
    return found


def _try_winners_and_backends(
    found: Findings, winners: Mapping[str, str], device: torch.device, timer: Timer
) -> None:
    workload = found.workload
    with _noting_failure(found, "the defaults"):
        work = workload.prepare(device)
        with _running({}):
            expected = work()
            found.seconds["default"] = found.seconds["tuned"] = timer(work)
        if winners.keys() & found.questions:
            del found.seconds["tuned"]
            with _noting_failure(found, "the winners together"):
                found.seconds["tuned"] = _time(workload, work, expected, timer, winners)
        if "cuda" in OPERATORS[workload.operator].backends.modules:
            with _noting_failure(found, "CUDA C++"):
                found.seconds["cuda"] = _time(workload, work, expected, timer, {}, "cuda")


def _time(
    workload: Workload,
    work: Work,
    expected: Results,
    timer: Timer,
    answers: Mapping[str, str],
    backend: str = "triton",
) -> float:
    with _running(answers, backend), watching_decisions() as decisions:
        error = worst_error(work(), expected)
        if faults := [decision.reason for decision in decisions if decision.failed]:
            raise ArithmeticError(faults[0])
        if not error <= 2 * TOLERANCE[workload.dtype]:  # each may be one tolerance from the truth
            raise ArithmeticError(f"its results differ from the default's by {error:.1e}")
        return timer(work)


@contextmanager
def _running(answers: Mapping[str, str], backend: str = "triton") -> Iterator[Trial]:
    with environment({"FASTCROP_BACKEND": backend}), trying(answers) as trial:
        yield trial


@contextmanager
def _noting_failure(found: Findings, subject: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        found.rejected[subject] = first_line(error)


def _is_a_gain(speed_ups: Sequence[float]) -> bool:
    return min(speed_ups) >= _NO_SLOWER and geometric_mean(speed_ups) >= _WORTH_KEEPING


def _best(findings: Sequence[Findings]) -> dict[str, str]:
    """Several workloads may ask one question. A candidate must run on all of them, and slow none."""
    speed_ups = defaultdict(list)
    for found in findings:
        for question, (_, *others) in found.questions.items():
            for candidate in others:
                speed_ups[question, candidate].append(found.speed_ups.get((question, candidate), 0.0))
    gains = [choice for choice, ratios in speed_ups.items() if _is_a_gain(ratios)]
    return dict(sorted(gains, key=lambda choice: geometric_mean(speed_ups[choice])))


def _compare_backends(findings: Sequence[Findings]) -> dict[tuple[str, torch.dtype], bool]:
    speed_ups = defaultdict(list)
    for found in findings:
        if triton_times := [seconds for name, seconds in found.seconds.items() if name != "cuda"]:
            ratio = min(triton_times) / found.seconds.get("cuda", torch.inf)
            speed_ups[found.workload.operator, found.workload.dtype].append(ratio)
    return {kind: _is_a_gain(ratios) for kind, ratios in speed_ups.items() if any(ratios)}
