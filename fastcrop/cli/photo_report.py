"""What a command over many photographs prints: results on stdout, progress and failures on stderr."""

import json
import os
import sys
from collections.abc import Mapping
from typing import Any, Self

from rich.console import Console

from fastcrop.training.runtime.progress import progress_bar

_CLOSED_PIPE = 141  # what a shell reports for a program that SIGPIPE ended


class PhotoReport:
    """Inside `with`, call `done` or `failed` for each photograph. Afterwards `status` is the exit status."""

    def __init__(self, command: str, total: int, *, as_json: bool) -> None:
        self.command, self.as_json, self.status = command, as_json, 0
        self._console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._bar = progress_bar(self._console)
        self._task = self._bar.add_task(command, total=total, detail="")

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> bool:
        self._bar.live.stop()
        if isinstance(error, BrokenPipeError):
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes it at exit
            self.status = _CLOSED_PIPE
        return isinstance(error, BrokenPipeError)

    def done(self, record: Mapping[str, Any], *lines: str) -> None:
        """Print `record` as a JSON line, or `lines` for a person."""
        text = json.dumps(record, allow_nan=False) if self.as_json else "\n".join(map(_printable, lines))
        if sys.stdout.isatty() and not self._bar.disable:
            self._console.print(text)  # above the bar, which shares the terminal
        else:
            encoding = sys.stdout.encoding or "utf-8"
            print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
        self._bar.advance(self._task)

    def failed(self, error: Exception) -> None:
        self.status = 1
        self._console.print(_printable(f"fastcrop {self.command}: {error}"))
        self._bar.advance(self._task)


def _printable(text: str) -> str:
    """A file's name may hold line breaks, a terminal's control codes, or bytes that are not text."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)
