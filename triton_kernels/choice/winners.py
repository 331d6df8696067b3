"""Choices that `fastcrop tune` can time, and the winners that it found on this kind of GPU."""

from collections.abc import Callable, Container, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import wraps
from typing import Any, TypeVar

from fastcrop import kernel_cache
from fastcrop.triton_kernels.choice.device import build
from fastcrop.triton_kernels.choice.plans import forget_plans, planned

Candidate = TypeVar("Candidate")


@dataclass
class Trial:
    answers: Mapping[str, str]
    questions: dict[str, list[str]] = field(default_factory=dict)  # those that were asked, with candidates


_trials: list[Trial] = []


def tunable(candidates: Callable[..., Sequence[Candidate]]) -> Callable[..., Candidate]:
    """Turns a function that lists candidates into one that returns the user's winner, or else the first.

    A question and its answer are stored as the `repr` of the arguments and of the candidate. An answer
    that is no longer a candidate is ignored.
    """
    name = f"{candidates.__module__.removeprefix('fastcrop.triton_kernels.')}.{candidates.__name__}"

    @planned
    @wraps(candidates)
    def choose(*args: Hashable) -> Any:
        options = {repr(candidate): candidate for candidate in candidates(*args)}
        question = f"{name}({', '.join(map(repr, args))})"
        if _trials:
            _trials[-1].questions[question] = list(options)
        answer = (_trials[-1].answers if _trials else stored_winners()).get(question)
        return options[answer if answer in options else next(iter(options))]

    return choose


@contextmanager
def trying(answers: Mapping[str, str]) -> Iterator[Trial]:
    """Inside, these answers take the place of the stored winners, in every thread."""
    _trials.append(Trial(answers))
    forget_plans()
    try:
        yield _trials[-1]
    finally:
        _trials.pop()
        forget_plans()


@planned
def stored_winners() -> dict[str, str]:
    winners = kernel_cache.read("winners", build())
    return winners if isinstance(winners, dict) else {}


def keep_winners(winners: Mapping[str, str], replacing: Container[str]) -> None:
    """Stores `winners`, and drops earlier answers to the questions in `replacing`."""
    forget_plans()
    kept = {question: answer for question, answer in stored_winners().items() if question not in replacing}
    kernel_cache.write("winners", build(), kept | dict(winners))
    forget_plans()
