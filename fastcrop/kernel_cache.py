"""What the self-check and `fastcrop tune` found, in the user's cache.

Each record is a file that is replaced whole, so processes need no lock. None outlives a change to the
Triton kernels' source.
"""

import hashlib
import json
import os
from functools import cache
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any

from fastcrop.folders import cache_folder


@cache
def _source_hash() -> str:
    files = sorted(Path(__file__).with_name("triton_kernels").rglob("*.py"))
    return _digest(b"".join(file.read_bytes() for file in files))


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:24]


def _path(kind: str, key: str) -> Path:
    return cache_folder("kernels") / _source_hash() / kind / f"{_digest(key.encode())}.json"


def read(kind: str, key: str) -> Any:
    """The stored value, or None if it is missing or damaged."""
    try:
        return json.loads(_path(kind, key).read_text())["value"]
    except (OSError, ValueError, KeyError, TypeError):
        return None


def write(kind: str, key: str, value: Any) -> None:
    file = _path(kind, key)
    file.parent.mkdir(parents=True, exist_ok=True)
    with NamedTemporaryFile("w", dir=file.parent, suffix=".partial", delete=False) as partial:
        json.dump({"key": key, "value": value}, partial, indent=1)
    os.replace(partial.name, file)
