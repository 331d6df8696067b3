"""Telling the user what was served. `startup/sitecustomize.py` makes a closing line of these records."""

import logging
import os
from contextlib import suppress

from fastcrop.ops.backends import first_use_listeners

RECORD_VARIABLE = "FASTCROP_RUN_RECORD"


def record(kind: str, text: str) -> None:
    """Under `fastcrop run`, add a line to the file that its processes share."""
    if path := os.environ.get(RECORD_VARIABLE):
        # A worker may outlive the process that owns the file, so none is created.
        with suppress(OSError), open(os.open(path, os.O_WRONLY | os.O_APPEND), "w", encoding="utf-8") as file:
            file.write(f"{kind} {text}\n")


def announce(text: str) -> None:
    """Through the log, since many projects silence every warning."""
    logging.getLogger("fastcrop").warning("fastcrop %s", text)
    record("note", text)


def brief(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0]


first_use_listeners.append(lambda operator, backend: record("ran", f"{operator} ({backend})"))
