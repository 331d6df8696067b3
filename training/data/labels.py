"""What the datasets' readers share: reading a label file, and holding validation out of training."""

import json
import math
import zlib
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any, TypeVar

from fastcrop.training.photos import SUFFIXES
from fastcrop.training.photos.finding import names_a_photo

T = TypeVar("T")

SPLITS = ("train", "val", "test")
_HELD_OUT_SHARE = 0.1


def check_split(split: str, dataset: str, splits: Sequence[str] = SPLITS) -> None:
    if split not in splits:
        raise ValueError(f"split must be one of {', '.join(splits)} for {dataset}, got {split!r}")


def hold_out(examples: Sequence[T], split: str, name: Callable[[T], str], source: Path) -> list[T]:
    """A tenth of the examples for "val" and the rest for "train", in their given order.

    They are picked by a hash of the name, so that every seed, machine and copy holds out the same ones.
    """
    if len(examples) < 2:
        raise ValueError(f"{source} needs two photographs or more: one is for validation")
    by_hash = sorted(range(len(examples)), key=lambda index: zlib.crc32(name(examples[index]).encode()))
    count = math.ceil(_HELD_OUT_SHARE * len(examples))
    return [examples[index] for index in sorted(by_hash[:count] if split == "val" else by_hash[count:])]


def list_photos(folder: Path) -> list[Path]:
    photos = [path for path in sorted(folder.iterdir()) if names_a_photo(path.name)]
    if not photos:
        raise ValueError(f"{folder} holds no photographs ({', '.join(SUFFIXES)})")
    return photos


def listed_photos(folder: Path, names: Sequence[str]) -> list[Path]:
    """The files that a split names, all of which must exist."""
    paths = [folder / name for name in names]
    if missing := [path for path in paths if not path.is_file()]:
        raise FileNotFoundError(
            f"{missing[0]} is missing ({len(missing):,} of this split's {len(paths):,} images are)"
        )
    return paths


def check_size(path: Path, max_bytes: int) -> None:
    if not path.is_file():
        raise FileNotFoundError(f"{path} is {'not a regular file' if path.exists() else 'missing'}")
    if path.stat().st_size > max_bytes:
        raise ValueError(f"{path}: this file may be at most {max_bytes // 2**20:,} MiB")


def read_lines(path: Path, max_bytes: int) -> list[str]:
    check_size(path, max_bytes)
    try:
        return path.read_text(encoding="utf-8-sig").split("\n")
    except UnicodeError as error:
        raise ValueError(f"{path}: not UTF-8 text; save it as UTF-8") from error


def read_json(path: Path, max_bytes: int, *, dropping: Collection[str] = ()) -> Any:
    """Keys in `dropping` are let go as they are parsed, which saves their memory."""

    def build(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(entries := dict(pairs)) < len(pairs):
            raise ValueError(f"the key {Counter(key for key, _ in pairs).most_common(1)[0][0]!r} is repeated")
        for key in dropping:
            entries.pop(key, None)
        return entries

    check_size(path, max_bytes)
    try:
        return json.loads(path.read_bytes(), object_pairs_hook=build)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path}: cannot be read as JSON ({error})") from error


def are_numbers(values: Any, count: int) -> bool:
    """Whether a JSON value is a list of that many numbers, each of a size that a pixel's place can have."""
    listed = isinstance(values, list) and len(values) == count
    return listed and all(type(value) in (int, float) and abs(value) < 2**31 for value in values)
