"""FCDB (Chen et al., 2017) and FLMS (Fang et al., 2014), as downloaded: people's crops, with no scores."""

from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastcrop.training.data.cache import Arrays, Photos
from fastcrop.training.data.gaic import MAX_CROPS, OVERSHOOT
from fastcrop.training.data.labels import are_numbers, check_size, check_split, hold_out, read_json
from fastcrop.training.data.split import Split
from fastcrop.training.runtime.extras import import_extra

FCDB_FILES = {"test": "cropping_testing_set.json", "train": "cropping_training_set.json"}
FLMS_FILE = "500_image_dataset.mat"
MAX_FILE_BYTES = 64 * 2**20
REASONS = {
    "missing": "missing",
    "placeholder": "Flickr's placeholder card",
    "misfit": "with a crop that does not fit the photograph",
}
_CARD_SIZE = [500, 374]


class Example(NamedTuple):
    photo: Path
    crops: Tensor  # (crops, 4): left, top, right, bottom, in pixels


def list_fcdb(root: Path, split: str) -> list[Example]:
    """FCDB has no validation split, so a tenth of its training list is held out."""
    check_split(split, "FCDB")
    path, examples = root / FCDB_FILES["test" if split == "test" else "train"], []
    if not isinstance(entries := read_json(path, MAX_FILE_BYTES), list):
        raise ValueError(f"{path}: expected a JSON list")
    for number, entry in enumerate(entries, start=1):
        if not (
            isinstance(entry, dict)
            and isinstance(entry.get("url"), str)
            and are_numbers(entry.get("crop"), 4)
        ):
            raise ValueError(
                f'{path}, entry {number}: expected a "url", and a "crop" of four numbers: left, top, width, '
                f"height, got {entry!r:.200}"
            )
        left, top, width, height = entry["crop"]
        crops = torch.tensor([[left, top, left + width, top + height]], dtype=torch.float32)
        examples.append(Example(root / "data" / entry["url"].rpartition("/")[2], crops))
    return examples if split == "test" else hold_out(examples, split, lambda e: e.photo.stem, path)


def list_flms(root: Path, split: str) -> list[Example]:
    check_split(split, "FLMS", ["test"])
    path, read, examples = root / FLMS_FILE, import_extra("scipy.io").loadmat, []
    check_size(path, MAX_FILE_BYTES)
    try:
        entries = [(str(entry[0].item()), entry[1].astype(np.float32)) for entry in read(path)["img_gt"].flat]
    except Exception as error:  # the reader raises nearly anything on a damaged file
        raise ValueError(
            f"{path}: expected a MATLAB file, before version 7.3, whose img_gt holds a name and a matrix of "
            f"crops for each image ({error!r:.200})"
        ) from error
    for name, rows in entries:
        shaped = rows.shape[1:] == (4,) and len(rows) <= MAX_CROPS and np.isfinite(rows).all()
        if not shaped or not len(given := rows[(rows >= 0).all(1)]):  # a negative row is an absent answer
            raise ValueError(
                f"{path}, {name!r:.80}: expected 1 to {MAX_CROPS:,} rows of top left bottom right"
            )
        examples.append(Example(root / "image" / name, torch.from_numpy(given[:, [1, 0, 3, 2]])))
    return examples


def best_crop_data(
    examples: Sequence[Example], read: Callable[[Sequence[Path]], Photos], root: Path
) -> tuple[Split, dict[str, int]]:
    """The usable photographs with their "corners", and how many were left out for each of REASONS."""
    present = [example for example in examples if example.photo.is_file()]
    photos = read([example.photo for example in present])
    results = photos.build(lambda index, arrays: _corners(present[index].crops, arrays))
    counts = Counter(result for result in results if isinstance(result, str))
    counts["missing"] = len(examples) - len(present)
    left_out = {reason: counts[reason] for reason in REASONS}
    usable = [
        (e.photo, result) for e, result in zip(present, results, strict=True) if isinstance(result, Tensor)
    ]
    if not usable:
        raise ValueError(
            f"{root}: none of the {len(examples):,} photographs can be used: {describe(left_out)}"
        )
    paths, crops = zip(*usable, strict=True)
    slots = torch.arange(max(map(len, crops)))
    corners = torch.stack([rows[slots % len(rows)] for rows in crops])  # a repeat changes no nearest crop
    return Split([path.name for path in paths], [read(paths)], {"corners": corners}), left_out


def describe(left_out: dict[str, int]) -> str:
    return ", ".join(f"{count:,} {REASONS[reason]}" for reason, count in left_out.items() if count) or "none"


def _corners(crops: Tensor, photo: Arrays) -> Tensor | str:
    """The crops as fractions, or the reason to leave the photograph out."""
    if photo["size"].tolist() == _CARD_SIZE and photo["pixels"].eq(photo["pixels"][..., :1]).all():
        return "placeholder"
    sides = photo["size"].repeat(2)
    clipped = crops.clamp(min=0).minimum(sides)
    if (crops - clipped).abs().max() > OVERSHOOT or (clipped[:, 2:] <= clipped[:, :2]).any():
        return "misfit"
    return clipped / sides
