"""Many photographs at once: threads decode them, in bounded memory, while a model takes batches."""

import ctypes
import platform
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import TypeVar

import torch
from PIL import Image

from fastcrop.training.photos.formats import Source, open_photo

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
    def hold(self, pixels: int) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: self._held == 0 or self._held + pixels <= PIXELS_AT_ONCE)
            self._held += pixels
        try:
            yield
        finally:
            # glibc keeps what each thread frees, which would come to one such photograph a thread.
            if pixels * torch.get_num_threads() > PIXELS_AT_ONCE and platform.libc_ver()[0] == "glibc":
                ctypes.CDLL(None).malloc_trim(0)
            with self._changed:
                self._held -= pixels
                self._changed.notify_all()


_budget = _PixelBudget()
_callers_images = threading.Lock()  # decoding one changes it, and it may be listed twice


def _pixels(source: Source) -> int:
    with open_photo(source) as stored:
        if stored is source:
            with _callers_images:
                stored.load()
        return stored.width * stored.height


def map_photos(
    work: Callable[[Source, Item], Result],
    jobs: Iterable[tuple[Source, Item | Failure]],
    *,
    ahead: int = 0,
) -> Iterator[tuple[Source, Result | Failure]]:
    """`work(source, item)` on as many threads as torch has, in order. Failed jobs pass through.

    The photograph's pixels count against the budget while `work` runs, so its result should be small.
    """

    def attempt(source: Source, item: Item | Failure) -> tuple[Source, Result | Failure]:
        if isinstance(item, Failure):
            return source, item
        try:
            with _budget.hold(_pixels(source)):
                return source, work(source, item)
        except (ValueError, OSError) as error:
            error.__cause__ = error.__context__ = None  # their frames hold the decoded pixels
            return source, error.with_traceback(None)

    threads = torch.get_num_threads()
    pool = ThreadPoolExecutor(threads)
    pending: deque[Future[tuple[Source, Result | Failure]]] = deque()
    try:
        for job in jobs:
            pending.append(pool.submit(attempt, *job))
            if len(pending) > ahead + 2 * threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def predict_photos(
    sources: Iterable[Source],
    prepare: Callable[[Source], Item],
    predict: Callable[[list[Item]], Iterable[Result]],
    batch_size: int,
) -> Iterator[tuple[Source, Result | Failure]]:
    """Each source with its result, in order. `prepare` runs on threads, and `predict` on the caller's."""
    if batch_size < 1:
        raise ValueError(f"batch_size must be at least 1, got {batch_size}")
    jobs = ((source, None) for source in sources)
    prepared = map_photos(lambda source, _: prepare(source), jobs, ahead=batch_size)
    while batch := list(islice(prepared, batch_size)):
        readable = [item for _, item in batch if not isinstance(item, Failure)]
        results = iter(predict(readable) if readable else ())
        for source, item in batch:
            yield source, item if isinstance(item, Failure) else next(results)


def predict_one(
    photo: Source, predict: Callable[[Source], Iterable[tuple[Source, Result | Failure]]], batched: str
) -> Result:
    """Its result, or its error raised. `batched` names the method that takes many."""
    if not isinstance(photo, Image.Image) and (isinstance(photo, list | tuple) or Path(photo).is_dir()):
        raise ValueError(f"photo must be one file or image; {batched} takes lists and folders")
    ((_, result),) = predict(photo)
    if isinstance(result, Failure):
        raise result
    return result
