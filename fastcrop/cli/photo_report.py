"""What a command over many photographs prints: results on stdout, progress and failures on stderr."""

import json
import os
import sys
from collections.abc import Mapping
from typing import Any, Self

from rich.console import Console

from fastcrop.cli.photo_inputs import PhotoInputs
from fastcrop.training.photos.encoding import saved_without
from fastcrop.training.photos.finding import Skipped
from fastcrop.training.photos.formats import name_of
from fastcrop.training.runtime.progress import progress_bar

_CLOSED_PIPE = 141  # what a shell reports for a program that SIGPIPE ended


class PhotoReport:
    """Inside `with`, call `done`, `skipped` or `failed` for each file. Leaving it prints how many of each."""

    def __init__(self, command: str, inputs: PhotoInputs, *, as_json: bool) -> None:
        self.command, self.as_json, self.status = command, as_json, 0
        self._inputs = inputs
        self._counts = dict.fromkeys(("done", "skipped", "failed"), 0)
        self._incomplete = 0
        self._console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._bar = progress_bar(self._console)
        self._task = self._bar.add_task(command, total=len(inputs.photos) + len(inputs.others), detail="")

    def __enter__(self) -> Self:
        self._bar.start()
        for other in self._inputs.others:
            if isinstance(other, Skipped):
                self.skipped(other)
            else:
                self.failed(other)
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> bool:
        self._bar.live.stop()
        if isinstance(error, BrokenPipeError):
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes it at exit
            self.status = _CLOSED_PIPE
        elif error is None or isinstance(error, KeyboardInterrupt):
            done, *rest = (f"{count:,} {outcome}" for outcome, count in self._counts.items())
            done += f" ({self._incomplete:,} with something left out)" if self._incomplete else ""
            self._say(", ".join([done, *rest]))
        return isinstance(error, BrokenPipeError)

    def done(self, record: Mapping[str, Any], *lines: str) -> None:
        """Print `record` as a JSON line, or `lines` for a person."""
        if self.as_json:
            self._print(json.dumps(record, allow_nan=False))
        elif lines:
            self._print("\n".join(map(_printable, lines)))
        if left_out := record.get("left_out"):
            self._incomplete += 1
            self._say(saved_without(record["path"], left_out))
        self._count("done")

    def skipped(self, skipped: Skipped) -> None:
        self._say(f"{name_of(skipped.source)}: skipped ({skipped.reason})")
        self._count("skipped")

    def failed(self, error: Exception) -> None:
        self.status = 1
        self._say(str(error))
        self._count("failed")

    def _print(self, text: str) -> None:
        if sys.stdout.isatty() and not self._bar.disable:
            self._console.print(text)  # above the bar, which shares the terminal
        else:
            encoding = sys.stdout.encoding or "utf-8"
            print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)

    def _say(self, text: str) -> None:
        self._console.print(_printable(f"fastcrop {self.command}: {text}"))

    def _count(self, outcome: str) -> None:
        self._counts[outcome] += 1
        self._bar.advance(self._task)


def _printable(text: str) -> str:
    """A file's name may hold line breaks, a terminal's control codes, or bytes that are not text."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)
