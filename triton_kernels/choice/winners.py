"""Choices that `fastcrop tune` can time, and the winners that it found on this kind of GPU."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import wraps
from pathlib import Path
from typing import Any, TypeVar

from fastcrop.triton_kernels.choice import store
from fastcrop.triton_kernels.choice.device import gpu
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
    winners = store.read("winners", gpu().name)
    return winners if isinstance(winners, dict) else {}


def keep_winners(winners: Mapping[str, str]) -> Path:
    """Adds to the stored winners, and returns their file."""
    forget_plans()
    store.write("winners", gpu().name, {**stored_winners(), **winners})
    forget_plans()
    return store.path("winners", gpu().name)
