"""Many photographs at once: threads decode them, in bounded memory, while a model takes batches."""

import ctypes
import os
import platform
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any, TypeVar

import torch

from fastcrop.training.photos.formats import Source, open_photo
from fastcrop.training.photos.header import frame_count
from fastcrop.training.runtime.threads import map_ahead

Photo = TypeVar("Photo", bound=Source)
Item = TypeVar("Item")
Result = TypeVar("Result")
# What went wrong with one photograph. It takes the place of that photograph's result.
Failure = ValueError | OSError

PIXELS_AT_ONCE = 250_000_000


class _PixelBudget:
    """Lets photographs in while their pixels fit. One that never would is let in alone."""

    def __init__(self) -> None:
        self._held = 0
        self._changed = threading.Condition()

    @contextmanager
    def hold(self, pixels: int, threads: int) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: self._held == 0 or self._held + pixels <= PIXELS_AT_ONCE)
            self._held += pixels
        try:
            yield
        finally:
            # glibc keeps what each thread frees, which would come to one such photograph a thread.
            if pixels * threads > PIXELS_AT_ONCE and platform.libc_ver()[0] == "glibc":
                ctypes.CDLL(None).malloc_trim(0)
            with self._changed:
                self._held -= pixels
                self._changed.notify_all()


_budget = _PixelBudget()


def _pixels(source: Source) -> int:
    with open_photo(source) as stored:
        return stored.width * stored.height * frame_count(source, stored)


def map_photos(
    work: Callable[[Photo, Item], Result],
    jobs: Iterable[tuple[Photo, Item | Failure]],
    *,
    ahead: int = 0,
) -> Iterator[tuple[Photo, Result | Failure]]:
    """`work(source, item)` on as many threads as torch has, in order. Failed jobs pass through.

    The photograph's pixels count against the budget while `work` runs, so its result should be small.
    """

    def attempt(job: tuple[Photo, Item | Failure]) -> tuple[Photo, Result | Failure]:
        source, item = job
        if isinstance(item, Failure):
            return source, item
        try:
            with _budget.hold(_pixels(source), threads):
                return source, work(source, item)
        except (ValueError, OSError) as error:
            error.__cause__ = error.__context__ = None  # their frames hold the decoded pixels
            return source, error.with_traceback(None)

    threads = torch.get_num_threads()
    return map_ahead(attempt, jobs, threads=threads, ahead=max(ahead, 2 * threads))


def predict_photos(
    sources: Iterable[Photo],
    prepare: Callable[[Photo], Item],
    predict: Callable[[list[Item]], Iterable[Result]],
    batch_size: int,
    *,
    side_by_side: bool = False,
) -> Iterator[tuple[Photo, Result | Failure]]:
    """Each source with its result, in order. `prepare` runs on threads, and `predict` on the caller's.

    With `side_by_side`, batches get a thread each. That suits a small model on a CPU, whose threads would
    otherwise spend their time waiting for each other among the decoders.
    """
    if batch_size < 1:
        raise ValueError(f"batch_size must be at least 1, got {batch_size}")

    def answer(batch: list[tuple[Photo, Item | Failure]]) -> list[tuple[Photo, Result | Failure]]:
        readable = [item for _, item in batch if not isinstance(item, Failure)]
        results = iter(predict(readable) if readable else ())
        return [(source, item if isinstance(item, Failure) else next(results)) for source, item in batch]

    def answer_alone(batch: list[tuple[Photo, Item | Failure]]) -> list[tuple[Photo, Result | Failure]]:
        torch.get_num_threads()  # torch gives a thread the default count when first asked, which must be now
        torch.set_num_threads(1)
        try:
            return answer(batch)
        finally:
            torch.set_num_threads(threads)  # the setting is this thread's, but also the default for new ones

    threads, jobs = torch.get_num_threads(), ((source, None) for source in sources)
    prepared = map_photos(lambda source, _: prepare(source), jobs, ahead=batch_size)
    batches = iter(lambda: list(islice(prepared, batch_size)), [])
    if side_by_side and threads > 1:
        answers: Iterator[list[Any]] = map_ahead(answer_alone, batches, threads=threads, ahead=threads // 2)
    else:
        answers = map(answer, batches)
    for answered in answers:
        yield from answered


def predict_one(
    photo: Source, predict: Callable[[list[Source]], Iterable[tuple[Source, Result | Failure]]], batched: str
) -> Result:
    """Its result, or its error raised. `batched` names the method that takes many."""
    if isinstance(photo, list | tuple) or (isinstance(photo, str | os.PathLike) and os.path.isdir(photo)):
        raise ValueError(f"photo must be one file, its bytes or an image; {batched} takes lists and folders")
    ((_, result),) = predict([photo])
    if isinstance(result, Failure):
        raise result
    return result
