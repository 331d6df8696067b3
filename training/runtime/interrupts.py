"""Holding Ctrl-C back until the run is at a point where it can save."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def deferred_interrupts(*, every_one: bool = False) -> Iterator[list[int]]:
    """Yields a list that receives the first SIGINT or SIGTERM. A second one acts as it usually would,
    unless `every_one` is held back.
    """
    received: list[int] = []
    previous: dict[int, Any] = {}

    def restore() -> None:
        for number, handler in previous.items():
            signal.signal(number, handler)

    def note(number: int, _: object) -> None:
        received.append(number)
        if not every_one:
            restore()

    if threading.current_thread() is threading.main_thread():  # no other may set handlers
        previous.update({number: signal.signal(number, note) for number in (signal.SIGINT, signal.SIGTERM)})
    try:
        yield received
    finally:
        restore()
