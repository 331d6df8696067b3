"""Photographs decoded once and kept on disk, under a hash of their contents."""

import hashlib
import json
import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, TypeVar

import PIL
import safetensors.torch
import torch
from filelock import FileLock
from safetensors import SafetensorError
from torch import Tensor

import fastcrop
from fastcrop.folders import cache_folder
from fastcrop.training.runtime import processes
from fastcrop.training.runtime.progress import counting
from fastcrop.training.runtime.storage import write_atomically
from fastcrop.training.runtime.threads import map_ahead

Arrays = dict[str, Tensor]
T = TypeVar("T")

_FAULTS_SHOWN = 10
_THREADS = min(16, os.cpu_count() or 1)
_QUEUED = 128
# A file changed twice within one tick of its file system's clock keeps its times. FAT's tick is 2 s.
_SETTLED_NANOSECONDS = 2 * 10**9
_KEPT_SECONDS = 30 * 24 * 3600
# Only such names are ever deleted, whatever else the cache's folder holds.
_SETTING_GLOB, _ENTRY_GLOB = "[0-9a-f]" * 16, f"??/{'[0-9a-f]' * 64}.safetensors"


class Photos:
    """What `prepare` makes of each file: named tensors, of the same shapes for every photograph.

    `prepare` is called on several threads, and raises ValueError or OSError, naming the file, for a faulty
    one. `settings` is JSON that names `prepare` and holds everything else that its result depends on.
    """

    def __init__(
        self, paths: Sequence[Path], prepare: Callable[[Path], Arrays], settings: Mapping[str, Any]
    ) -> None:
        self.paths, self.prepare = paths, prepare
        key = json.dumps([fastcrop.__version__, PIL.__version__, settings], sort_keys=True)
        self.folder = cache_folder("photos") / _short_hash(key.encode())
        self._digests = _digests(paths)

    def build(self, read_labels: Callable[[int, Arrays], Any] = lambda index, arrays: None) -> list[Any]:
        """Fill the cache; returns what `read_labels` gives for each photograph's index and tensors.

        One error names all the faulty files, of photographs and labels alike.
        """
        with suppress(OSError):
            os.utime(self.folder)
        _evict_unused()
        return _check_each(lambda index: read_labels(index, self._cached(index)), len(self.paths))

    def batch(self, indices: Tensor, *, cached: bool = True) -> Arrays:
        rows = [self._cached(i) if cached else self.prepare(self.paths[i]) for i in indices.tolist()]
        return {name: torch.stack([row[name] for row in rows]) for name in rows[0]}

    def _cached(self, index: int) -> Arrays:
        path, digest = self.paths[index], self._digests[index]
        entry = self.folder / digest[:2] / f"{digest}.safetensors"
        with suppress(OSError, SafetensorError):  # an absent or damaged entry is made again
            return safetensors.torch.load_file(entry)
        arrays = {name: tensor.detach().contiguous() for name, tensor in self.prepare(path).items()}
        if _digest(path) != digest:
            raise ValueError(f"{path} has changed since this run started")
        _store(entry, safetensors.torch.save(arrays))
        return arrays


def _evict_unused() -> None:
    """Each new size, and each upgrade of fastcrop or Pillow, leaves a whole dataset's entries behind."""
    for folder in cache_folder("photos").glob(_SETTING_GLOB):
        with suppress(OSError):  # another run is doing the same, or they are another user's
            if time.time() - folder.stat().st_mtime > _KEPT_SECONDS:
                for entry in folder.glob(_ENTRY_GLOB):
                    entry.unlink()


def fingerprint(paths: Iterable[Path]) -> str:
    """Tells one sequence of files from another, wherever they are kept."""
    return _short_hash(bytes.fromhex("".join(_digests(list(paths)))))


def file_fingerprint(path: Path | None) -> str | None:
    """The same for one optional file, such as starting weights."""
    return None if path is None else _digests([path])[0][:16]


def _digests(paths: Sequence[Path]) -> list[str]:
    """Each file's SHA-256, remembered for as long as the file keeps its size and times."""
    memos = {
        folder: cache_folder("hashes") / f"{_short_hash(os.fsencode(folder.resolve()))}.json"
        for folder in {path.parent for path in paths}
    }
    known: dict[Path, dict[str, str]] = defaultdict(dict)
    for folder, memo in memos.items():
        with suppress(OSError, ValueError):
            known[folder] = json.loads(memo.read_bytes())
    settled, learnt = time.time_ns() - _SETTLED_NANOSECONDS, set()

    def digest(index: int) -> str:
        path, status = paths[index], paths[index].stat()
        stamp = f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
        old_stamp, _, value = known[path.parent].get(path.name, "").rpartition(" ")
        if old_stamp != stamp:
            value = _digest(path)
            if status.st_ctime_ns < settled:
                known[path.parent][path.name] = f"{stamp} {value}"
                learnt.add(path.parent)
        return value

    digests = _check_each(digest, len(paths))
    for folder in learnt:
        _store(memos[folder], json.dumps(known[folder]).encode())
    return digests


def _check_each(read: Callable[[int], T], count: int) -> list[T]:
    """`read` of every index, in parallel; or one error that names all the faulty files."""
    faults: dict[int, str] = {}

    def attempt(index: int) -> Any:
        try:
            return read(index)
        except _CacheError:
            raise
        except (ValueError, OSError) as error:
            faults[index] = str(error)

    # Under torchrun each process starts at its own share, and finds the others' done.
    first = count * processes.rank() // processes.count()
    order = [*range(first, count), *range(first)]
    results: dict[int, T] = {}
    attempts = map_ahead(attempt, order, threads=_THREADS, ahead=_QUEUED)
    with closing(attempts), counting("Reading files", count) as advance:
        for index, result in zip(order, attempts, strict=True):
            results[index] = result
            advance(1)
    if faults:
        heading = [f"{len(faults)} of {count} photographs cannot be used:"] if len(faults) > 1 else []
        raise ValueError("\n".join(heading + [faults[index] for index in sorted(faults)[:_FAULTS_SHOWN]]))
    return [results[index] for index in range(count)]


class _CacheError(OSError):
    """The cache's own fault, as against a dataset's."""


def _store(path: Path, contents: bytes) -> None:
    try:
        path.parents[1].mkdir(mode=0o700, parents=True, exist_ok=True)  # photographs may be private
        path.parent.mkdir(mode=0o700, exist_ok=True)
        with FileLock(path.parent / ".lock"):
            write_atomically(path, contents)
    except OSError as error:
        raise _CacheError(
            f"cannot write the cache ({error}): set FASTCROP_CACHE to another folder"
        ) from error


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _short_hash(contents: bytes) -> str:
    return hashlib.sha256(contents).hexdigest()[:16]
