"""Where fastcrop keeps files between runs."""

import os
from pathlib import Path


def cache_folder(name: str) -> Path:
    """That part of the user's cache. It may not exist yet."""
    caches = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    return Path(os.environ.get("FASTCROP_CACHE") or caches / "fastcrop").expanduser() / name
