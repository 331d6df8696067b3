"""The progress bar."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

from fastcrop.training.runtime import processes


def progress_bar(console: Console) -> Progress:
    """Shown only on a terminal, by the first process. Each task needs a `detail` field."""
    return Progress(
        "{task.description}",
        BarColumn(bar_width=None),
        MofNCompleteColumn(),
        "{task.fields[detail]}",
        TimeRemainingColumn(),
        console=console,
        transient=True,
        redirect_stdout=False,
        disable=not console.is_terminal or processes.rank() > 0,
    )


@contextmanager
def counting(description: str, total: int) -> Iterator[Callable[[int], None]]:
    """A bar on standard error; yields the function that advances it."""
    with progress_bar(Console(stderr=True)) as bar:
        task = bar.add_task(description, total=total, detail="")
        yield lambda done: bar.advance(task, done)
