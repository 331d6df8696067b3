"""The GAIC dataset of Zeng et al., in the layout of either version, as downloaded."""

import math
import zlib
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from fastcrop.training.photos import SUFFIXES

SPLITS = ("train", "val", "test")
UNRATED = -2
MAX_LABEL_BYTES = 4 * 2**20
MAX_CROPS = 10_000
_HELD_OUT_SHARE = 0.1
_OVERSHOOT = 2  # pixels that rounding may add to an edge


class Example(NamedTuple):
    photo: Path
    labels: Path


def list_split(root: str | Path, split: str) -> list[Example]:
    """A split's files, by name. Without `images/val`, as in v1, a tenth of `images/train` is held out."""
    root = Path(root)
    if split not in SPLITS:
        raise ValueError(f"split must be one of {', '.join(SPLITS)}, got {split!r}")
    if split == "test" or (root / "images" / "val").is_dir():
        return _list_folder(root, split)
    examples = _list_folder(root, "train")
    if len(examples) < 2:
        raise ValueError(f"{root / 'images' / 'train'} needs two photographs or more: one is for validation")
    # By a hash of the name, so that every seed, machine and copy of the dataset holds out the same ones.
    examples.sort(key=lambda example: zlib.crc32(example.photo.stem.encode()))
    held_out = math.ceil(_HELD_OUT_SHARE * len(examples))
    return sorted(examples[:held_out] if split == "val" else examples[held_out:])


def _list_folder(root: Path, split: str) -> list[Example]:
    images, annotations = root / "images" / split, root / "annotations"
    for folder in (images, annotations):
        if not folder.is_dir():
            raise FileNotFoundError(
                f"{folder} is missing: a GAIC folder holds images/{split} and annotations"
            )
    if (annotations / split).is_dir():
        annotations /= split
    # Names with a leading dot are what macOS leaves in archives.
    photos = [p for p in sorted(images.iterdir()) if p.suffix.lower() in SUFFIXES and p.name[0] != "."]
    if not photos:
        raise ValueError(f"{images} holds no photographs ({', '.join(SUFFIXES)})")
    examples = [Example(photo, annotations / f"{photo.stem}.txt") for photo in photos]
    if unlabelled := [example for example in examples if not example.labels.is_file()]:
        raise FileNotFoundError(
            f"{unlabelled[0].labels} is missing; {len(unlabelled)} of {len(examples)} photographs "
            f"in {images} have no label file"
        )
    return examples


def read_crops(path: Path, width: int, height: int) -> Tensor:
    """The rated crops of a photograph of that size: (crops, 5), corners as fractions and then the score."""
    if path.stat().st_size > MAX_LABEL_BYTES:
        raise ValueError(f"{path}: a label file may be at most {MAX_LABEL_BYTES // 2**20} MiB")
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except UnicodeError as error:
        raise ValueError(f"{path}: not UTF-8 text; save it as UTF-8") from error
    crops = []
    for number, line in enumerate(lines, start=1):
        try:
            if line.strip() and (crop := _parse_crop(line, width, height)):
                crops.append(crop)
        except ValueError as error:
            raise ValueError(f"{path}, line {number}: {error}, got {line.strip()[:80]!r}") from None
    if not 1 <= len(crops) <= MAX_CROPS:
        raise ValueError(f"{path}: expected 1 to {MAX_CROPS:,} rated crops, got {len(crops):,}")
    rows = torch.tensor(crops) / torch.tensor([width, height, width, height, 1])
    rows[:, :4].clamp_(0, 1)
    return rows


def _parse_crop(line: str, width: int, height: int) -> tuple[float, ...] | None:
    try:
        top, left, bottom, right, score = map(float, line.split())
    except ValueError:
        raise ValueError(
            "expected five numbers with decimal points, between spaces or tabs: top left bottom right score"
        ) from None
    if score == UNRATED:
        return None
    if not 0 <= score < 6:  # v2 is reported to stray a little outside the scale
        raise ValueError(f"expected a score on the scale of 1 to 5, or {UNRATED} for an unrated crop")
    for low, high, side in ((left, right, width), (top, bottom, height)):
        if not (low >= -_OVERSHOOT and high <= side + _OVERSHOOT and min(high, side) - max(low, 0) >= 1):
            raise ValueError(
                f"expected top left bottom right, in pixels of a photograph {width} wide and {height} high"
            )
    return left, top, right, bottom, score
