"""The shapes that the kernels are tuned on, and the configurations that the sweep tries there."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any, NamedTuple
from unittest import mock

from fastcrop.bench.suites.ss2d import stage
from fastcrop.triton_kernels import assignment
from fastcrop.triton_kernels.attention import launch as attention
from fastcrop.triton_kernels.recurrence import Carry
from fastcrop.triton_kernels.selective_scan import launch as scan
from fastcrop.triton_kernels.ss2d import launch as ss2d

# Every other row of the benchmarks is held out.
TUNED_SHAPES = {
    "ss2d": [*(stage(i, 16, 512, 1)[:-1] for i in range(4)), *(stage(i, 16, 224, 16)[:-1] for i in (0, 2))],
    "scan": [(16, 384 << i, 3136 >> 2 * i, states, 4) for states in (1, 16) for i in (0, 2)],
    "attention": [(16, 8, 90, 256), (2, 8, 900, 4096)],
    "assignment": [(96, 90, 37)],
}
_LAUNCHERS = {"ss2d": ss2d, "scan": scan, "attention": attention, "assignment": assignment}


class Candidate(NamedTuple):
    choice: str  # a launcher's choose_carry, choose_split or choose_warps, or a kernel of its choose_config
    value: Any

    def __str__(self) -> str:
        return (
            f"{self.choice}={'x'.join(map(str, self.value)) if isinstance(self.value, tuple) else self.value}"
        )


def _options(operator: str, states: int) -> dict[str, list[Any]]:
    if operator == "assignment":
        return {"warps": [2, 4]}
    if operator == "attention":  # own rows, step, warps, stages
        tilings = {
            "forward": [(32, 64, 2, 3), (64, 128, 4, 2), (128, 64, 8, 3)],
            "backward": [(32, 32, 2, 2), (64, 64, 4, 2), (128, 32, 8, 3)],
        }
        return {kernel: [attention.Tiling(*row) for row in rows] for kernel, rows in tilings.items()}
    if operator == "scan":  # channels, warps
        configs = {"forward": [(16, 4), (8, 1), (32, 8)], "backward": [(16, 4), (16, 2), (32, 8)]}
        options = {kernel: [scan.Config(*row) for row in rows] for kernel, rows in configs.items()}
        return options | {"split": [False, True], "carry": [Carry(128, 8, 4), Carry(64, 16, 2)]}
    if states == 1:  # channels, states, warps, stages
        blocks = {
            "summarize": [(32, 1, 1, 1), (32, 1, 2, 3), (64, 1, 4, 2)],
            "forward": [(32, 1, 4, 1), (32, 1, 2, 3), (64, 1, 4, 2)],
            "backward": [(32, 1, 4, 2), (32, 1, 2, 1), (64, 1, 8, 2)],
        }
        carries = [Carry(32, 16, 1), Carry(128, 16, 4)]
    else:
        blocks = {
            "summarize": [(32, 4, 4, 1), (32, 8, 4, 2), (32, 16, 4, 1)],
            "forward": [(32, 8, 4, 1), (32, 8, 4, 2), (16, 16, 2, 1)],
            "backward": [(32, 4, 4, 1), (32, 4, 4, 2), (16, 8, 2, 1)],
        }
        carries = [Carry(128, 16, 4), Carry(512, 4, 4)]
    return {kernel: [ss2d.Config(*row) for row in rows] for kernel, rows in blocks.items()} | {
        "carry": carries
    }


def candidates(operator: str, shape: tuple[int, ...]) -> Iterator[Candidate]:
    states = shape[-1] if operator == "ss2d" else 0
    return (
        Candidate(choice, value) for choice, values in _options(operator, states).items() for value in values
    )


def trying(operator: str, candidate: Candidate) -> AbstractContextManager:
    """Inside, the launcher makes this one choice the candidate's way."""
    launcher, (choice, value) = _LAUNCHERS[operator], candidate
    if hasattr(launcher, f"choose_{choice}"):
        return mock.patch.object(launcher, f"choose_{choice}", return_value=value)
    usual = launcher.choose_config
    return mock.patch.object(
        launcher, "choose_config", lambda kernel, *sizes: value if kernel == choice else usual(kernel, *sizes)
    )
