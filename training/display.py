"""What a person sees of a run."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from statistics import fmean

import torch
from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn
from rich.table import Column, Table

from fastcrop.ops.ss2d import backends
from fastcrop.training.devices import compute_dtype


def show(figure: float) -> str:
    """Four digits, for a percentage and for an error of 0.1760 alike."""
    return f"{figure:#.4g}"


def figure_table(title: str, columns: Mapping[str, Mapping[str, float]]) -> Table:
    """A row for each of the first column's figures. Other columns may lack some."""
    table = Table(title, *(Column(name, justify="right") for name in columns), box=box.SIMPLE)
    for metric in next(iter(columns.values())):
        table.add_row(metric, *(show(row[metric]) if metric in row else "" for row in columns.values()))
    return table


@contextmanager
def counting(description: str, total: int) -> Iterator[Callable[[int], None]]:
    """A bar on standard error, if that is a terminal; yields the function that advances it."""
    console = Console(stderr=True)
    with Progress(
        console=console, transient=True, redirect_stdout=False, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task(description, total=total)
        yield lambda done: bar.advance(task, done)


class Display:
    """A progress bar, and a line for each epoch, which is what a log file keeps."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._console = Console(markup=False, highlight=False)
        self._bar = Progress(
            "{task.description}",
            BarColumn(bar_width=None),
            MofNCompleteColumn(),
            "{task.fields[figures]}",
            TimeRemainingColumn(),
            console=self._console,
            transient=True,
            disable=not self._console.is_terminal,
        )
        self._steps: list[tuple[float, int, float]] = []  # this epoch's: loss, images, seconds

    def kernels(self) -> str:
        """Asked afresh each time, because a backend that fails is replaced."""
        return f"{backends.in_use(self.device, compute_dtype(self.device))} kernels"

    def say(self, text: str) -> None:
        self._console.print(text, soft_wrap=True)

    @contextmanager
    def progress(self, done: int, total: int) -> Iterator[None]:
        self._task = self._bar.add_task(self.kernels(), completed=done, total=total, figures="")
        with self._bar:
            yield

    def step(self, loss: float, images: int, seconds: float) -> None:
        self._steps.append((loss, images, seconds))
        self._bar.update(self._task, advance=1, description=self.kernels(), figures=self._figures())

    def epoch(self, epoch: int, epochs: int, validation: str) -> None:
        self.say(f"epoch {epoch}/{epochs}  {self._figures()}  {self.kernels()}  validation {validation}")
        self._steps.clear()

    def _figures(self) -> str:
        losses, images, seconds = zip(*self._steps, strict=True)
        return f"loss {fmean(losses):.3f}  {sum(images) / sum(seconds):.1f} img/s"

    def compare(self, columns: Mapping[str, Mapping[str, float]]) -> None:
        self._console.print(figure_table("validation", columns))
