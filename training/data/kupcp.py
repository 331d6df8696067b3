"""The KU-PCP dataset of Lee et al., as downloaded. Row k of a label file belongs to the image numbered k."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from fastcrop.training.data.labels import check_split, hold_out, list_photos, read_lines

# In the order of KU-PCP's columns.
COMPOSITIONS = (
    *("rule of thirds", "vertical", "horizontal", "diagonal", "curved"),
    *("triangle", "center", "symmetric", "pattern"),
)
MAX_LABEL_BYTES = 64 * 2**20

Flags = tuple[bool, ...]  # one for each of COMPOSITIONS; none for an empty line


class Example(NamedTuple):
    photo: Path
    flags: Flags


def label_file(root: Path, split: str) -> Path:
    return root / ("test_label.txt" if split == "test" else "train_label.txt")


def list_split(root: Path, split: str) -> list[Example]:
    """The images that have a class, by number. A tenth of the training images is held out as "val"."""
    check_split(split, "KU-PCP")
    folder, labels = root / ("test_img" if split == "test" else "train_img"), label_file(root, split)
    if not folder.is_dir():
        raise FileNotFoundError(f"{folder} is missing: a KU-PCP folder holds {folder.name} and {labels.name}")
    photos = _by_number(folder)
    rows = _aligned(_read_rows(labels), photos, labels)
    examples = [Example(photos[k], rows[k - 1]) for k in sorted(photos) if any(rows[k - 1])]
    if not examples:
        raise ValueError(f"{labels} gives no class to any image in {folder}")
    return examples if split == "test" else hold_out(examples, split, lambda e: e.photo.stem, folder)


def _by_number(folder: Path) -> dict[int, Path]:
    photos: dict[int, Path] = {}
    for photo in list_photos(folder):
        if not photo.stem.isdecimal() or int(photo.stem) == 0:
            raise ValueError(
                f"{photo}: an image's name must be the number of its row, from 1, as in 0001.jpg"
            )
        if (other := photos.setdefault(int(photo.stem), photo)) != photo:
            raise ValueError(f"{photo} and {other.name} have the same number")
    return photos


def _read_rows(path: Path) -> list[Flags]:
    rows = []
    for number, line in enumerate(read_lines(path, MAX_LABEL_BYTES), start=1):
        cells = re.findall(r"[^\s,;]+", line)
        if cells and (len(cells) != len(COMPOSITIONS) or not set(cells) <= {"0", "1"}):
            raise ValueError(f"{path}, line {number}: expected nine flags, each 0 or 1, got {line[:80]!r}")
        rows.append(tuple(cell == "1" for cell in cells))
    while rows and not rows[-1]:
        rows.pop()
    return rows


def _aligned(lines: list[Flags], numbers: Collection[int], path: Path) -> list[Flags]:
    """The row of each image from 1 up.

    An empty line may hold an image's place or be mere spacing, and the wrong guess shifts every later
    label. So the last image's number has to settle it.
    """
    last, filled = max(numbers), [row for row in lines if row]
    empty = [number for number, row in enumerate(lines, start=1) if not row]
    if len(lines) < last:
        raise ValueError(f"{path} has {len(lines):,} rows, and there is an image numbered {last}")
    if not empty or len(filled) < last:  # the last image only has a row if they count
        return lines
    if len(filled) == last and any(number in numbers or number > last for number in empty):
        return filled
    raise ValueError(
        f"{path}, line {empty[0]}: this empty line may or may not stand for image {empty[0]}; "
        "write nine zeros if it does, and delete it if not"
    )
