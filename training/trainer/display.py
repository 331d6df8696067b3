"""What a person sees of a run."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from rich.console import Console

from fastcrop.ops.ss2d import backends
from fastcrop.training.evaluation.tables import figure_table, shown
from fastcrop.training.runtime.progress import progress_bar


@dataclass(frozen=True)
class Throughput:
    """Of some steps, without validation, saving or compiling."""

    images: int = 0
    seconds: float = 0.0
    waited: float = 0.0  # the seconds of those in which the device had no data

    def __add__(self, other: "Throughput") -> "Throughput":
        return Throughput(
            self.images + other.images, self.seconds + other.seconds, self.waited + other.waited
        )

    def metrics(self) -> dict[str, float]:
        return {"images_a_second": self.images / self.seconds, "waiting_share": self.waited / self.seconds}

    def __str__(self) -> str:
        return "{images_a_second:.1f} img/s  {waiting_share:.0%} waiting for data".format(**self.metrics())


class Display:
    """A progress bar, and a line for each epoch, which is what a log file keeps."""

    def __init__(self, device: torch.device, dtype: torch.dtype, *, quiet: bool) -> None:
        self.device, self.dtype = device, dtype
        self._console = Console(markup=False, emoji=False, highlight=False, quiet=quiet)
        self._bar = progress_bar(self._console)
        self._start_epoch()

    def _start_epoch(self) -> None:
        self._throughput, self._loss_sum, self._loss_count = Throughput(), 0.0, 0

    def kernels(self) -> str:
        """Asked afresh each time, because a backend that fails is replaced."""
        return f"{backends.in_use(self.device, self.dtype)} kernels"

    def say(self, text: str) -> None:
        self._console.print(text, soft_wrap=True)

    @contextmanager
    def progress(self, done: int, total: int) -> Iterator[None]:
        self._task = self._bar.add_task(self.kernels(), completed=done, total=total, detail="")
        with self._bar:
            yield
        self._bar.remove_task(self._task)

    def advance(self, steps: int, losses: Sequence[float], throughput: Throughput) -> None:
        self._throughput += throughput
        self._loss_sum += sum(losses)
        self._loss_count += len(losses)
        self._bar.update(self._task, advance=steps, description=self.kernels(), detail=self._metrics())

    def epoch(self, epoch: int, epochs: int, validation: str = "") -> None:
        self.say(f"epoch {epoch}/{epochs}  {self._metrics()}  {self.kernels()}{validation}")
        self._start_epoch()

    def _metrics(self) -> str:
        loss = self._loss_sum / self._loss_count if self._loss_count else math.nan
        return f"loss {loss:.3f}  {self._throughput}"

    def compare(self, columns: Mapping[str, Mapping[str, float]]) -> None:
        self._console.print(figure_table("validation", {name: shown(row) for name, row in columns.items()}))
