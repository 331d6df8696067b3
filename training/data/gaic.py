"""The GAIC dataset of Zeng et al., in the layout of either version, as downloaded."""

from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from fastcrop.training.data.labels import check_split, hold_out, list_photos, read_lines

UNRATED = -2
MAX_LABEL_BYTES = 4 * 2**20
MAX_CROPS = 10_000
OVERSHOOT = 2  # pixels that rounding may add to an edge


class Example(NamedTuple):
    photo: Path
    labels: Path


def list_split(root: str | Path, split: str) -> list[Example]:
    """A split's files, by name. Without `images/val`, as in v1, a tenth of `images/train` is held out."""
    root = Path(root)
    check_split(split, "GAIC")
    if split == "test" or (root / "images" / "val").is_dir():
        return _list_folder(root, split)
    return hold_out(_list_folder(root, "train"), split, lambda e: e.photo.stem, root / "images" / "train")


def _list_folder(root: Path, split: str) -> list[Example]:
    images, annotations = root / "images" / split, root / "annotations"
    for folder in (images, annotations):
        if not folder.is_dir():
            raise FileNotFoundError(
                f"{folder} is missing: a GAIC folder holds images/{split} and annotations"
            )
    if (annotations / split).is_dir():
        annotations /= split
    examples = [Example(photo, annotations / f"{photo.stem}.txt") for photo in list_photos(images)]
    if unlabelled := [example for example in examples if not example.labels.is_file()]:
        raise FileNotFoundError(
            f"{unlabelled[0].labels} is missing; {len(unlabelled)} of {len(examples)} photographs "
            f"in {images} have no label file"
        )
    return examples


def read_crops(path: Path, width: int, height: int) -> Tensor:
    """The rated crops of a photograph of that size: (crops, 5), corners as fractions and then the score."""
    crops = []
    for number, line in enumerate(read_lines(path, MAX_LABEL_BYTES), start=1):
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
        if not (low >= -OVERSHOOT and high <= side + OVERSHOOT and min(high, side) - max(low, 0) >= 1):
            raise ValueError(
                f"expected top left bottom right, in pixels of a photograph {width} wide and {height} high"
            )
    return left, top, right, bottom, score
