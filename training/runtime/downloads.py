"""Files of published weights, fetched once into the user's cache."""

import sys
from collections.abc import Callable
from http.client import HTTPException
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from urllib.parse import urlsplit

import torch
from filelock import FileLock

from fastcrop.folders import cache_folder


def downloaded(url: str, check: Callable[[Path], object]) -> Path:
    """The cached copy of `url`. It is kept only if `check` can read it, which a page or a part fails."""
    path = cache_folder("weights") / PurePosixPath(urlsplit(url).path).name
    if path.exists():
        return path
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_name(f".{path.name}.lock")):
            if not path.exists():  # another process may have fetched it meanwhile
                _download(url, path, check)
    except (OSError, HTTPException, ValueError) as error:
        raise OSError(f"cannot download {path.name} ({error}): fetch {url} and save it as {path}") from error
    return path


def _download(url: str, path: Path, check: Callable[[Path], object]) -> None:
    print(f"Downloading {url} to {path}", file=sys.stderr)
    with TemporaryDirectory(dir=path.parent) as folder:
        partial = Path(folder, path.name)
        torch.hub.download_url_to_file(url, str(partial), progress=sys.stderr.isatty())
        try:
            check(partial)
        except ValueError as error:
            raise ValueError("what arrived is not a whole file of weights") from error
        partial.replace(path)
