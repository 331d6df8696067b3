"""Small records in the user's cache. Each is a file that is replaced whole, so processes need no lock."""

import hashlib
import json
import os
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any

from fastcrop.folders import cache_folder


def path(kind: str, key: str) -> Path:
    return cache_folder("kernels") / kind / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.json"


def read(kind: str, key: str) -> Any:
    """The stored value, or None if it is missing or damaged."""
    try:
        return json.loads(path(kind, key).read_text())["value"]
    except (OSError, ValueError, KeyError, TypeError):
        return None


def write(kind: str, key: str, value: Any) -> None:
    file = path(kind, key)
    file.parent.mkdir(parents=True, exist_ok=True)
    with NamedTemporaryFile("w", dir=file.parent, suffix=".partial", delete=False) as partial:
        json.dump({"key": key, "value": value}, partial, indent=1)
    os.replace(partial.name, file)
