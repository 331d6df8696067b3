"""The CADB dataset of Zhang, Niu and Zhang, as downloaded."""

from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastcrop.training.data.labels import SPLITS, check_split, hold_out, listed_photos, read_json

LEVELS = 5
SPLIT_FILE = "split.json"
SCORES_FILE = "composition_scores.json"
ATTRIBUTES_FILE = "composition_attributes.json"
WEIGHTS_FILE = "emdloss_weight.json"
ATTRIBUTE_KEYS = ("RuleOfThirds", "BalacingElements", "DoF", "Object", "Symmetry", "Repetition")  # sic
MAX_FILE_BYTES = 256 * 2**20
_ROUNDING = 0.03  # of five shares written with two decimals
_IF_MISSING = {
    SPLIT_FILE: 'it lists the images, as {"train": [names], "test": [names]}',
    SCORES_FILE: "it holds each image's ratings",
    ATTRIBUTES_FILE: "to train without attributes, give --no-attributes",
    WEIGHTS_FILE: "to weigh every image alike (beta = 1), give --no-weighted-emd",
}


class Labels(NamedTuple):
    distributions: Tensor  # (images, 5)
    means: Tensor  # (images,)
    attributes: Tensor  # (images, 6)
    weights: Tensor  # (images,): each image's beta

    @property
    def rated(self) -> Tensor:
        """The authors' loss takes an attribute of 0 to be unrated."""
        return self.attributes != 0


def list_split(root: Path, split: str) -> list[str]:
    """A split's image names. Unless the file has a "val" list, a tenth of "train" is held out."""
    check_split(split, "CADB")
    path = root / SPLIT_FILE
    contents = _read_object(path)
    lists = {key: _names(path, contents, key) for key in SPLITS if key != "val" or key in contents}
    name, count = Counter(name for names in lists.values() for name in names).most_common(1)[0]
    if count > 1:
        raise ValueError(f"{path}: {name!r} is listed {count} times; an image belongs to one split, once")
    if split == "test" or "val" in lists:
        return lists[split]
    return hold_out(sorted(lists["train"]), split, str, path)


def image_paths(root: Path, names: Sequence[str]) -> list[Path]:
    return listed_photos(root / "images", names)


def read_labels(
    root: Path, names: Sequence[str], *, attributes: bool = False, weights: bool = False
) -> Labels:
    """Files that are not asked for are not read: their attributes are unrated, and their weights 1."""
    scores, count = _read_rows(root / SCORES_FILE, names, _parse_scores), len(names)
    return Labels(
        scores[:, :LEVELS],
        scores[:, LEVELS],
        _read_rows(root / ATTRIBUTES_FILE, names, _parse_attributes)
        if attributes
        else torch.zeros(count, len(ATTRIBUTE_KEYS)),
        _read_rows(root / WEIGHTS_FILE, names, _parse_weight)[:, 0] if weights else torch.ones(count),
    )


def _read_object(path: Path) -> dict[str, Any]:
    if not path.parent.is_dir():
        raise FileNotFoundError(f"there is no folder at {path.parent}")
    if not path.is_file():
        raise FileNotFoundError(f"{path} is missing: {_IF_MISSING[path.name]}")
    contents = read_json(path, MAX_FILE_BYTES)
    if not isinstance(contents, dict):
        raise ValueError(f"{path}: expected a JSON object, got {type(contents).__name__}")
    return contents


def _names(path: Path, contents: dict[str, Any], split: str) -> list[str]:
    names = contents.get(split)
    if not isinstance(names, list) or not names:
        raise ValueError(f'{path}: expected a list of one or more image names under "{split}"')
    for name in names:
        if not isinstance(name, str) or not name.isprintable() or Path(name).name != name:
            raise ValueError(
                f'{path}: expected the name of a file in images/ under "{split}", got {name!r:.80}'
            )
    return names


def _read_rows(path: Path, names: Sequence[str], parse: Callable[[Any], list[float]]) -> Tensor:
    entries, rows = _read_object(path), []
    for name in names:
        if name not in entries:
            raise ValueError(f"{path} has no entry for {name!r}")
        try:
            rows.append(parse(entries[name]))
        except ValueError as error:
            raise ValueError(f"{path}, entry {name!r}: {error}, got {entries[name]!r:.120}") from None
    return torch.tensor(rows, dtype=torch.float32)


def _within(value: Any, least: float, most: float) -> bool:
    return type(value) in (int, float) and least <= value <= most


def _parse_scores(entry: Any) -> list[float]:
    shares, mean = (entry.get("dist"), entry.get("mean")) if isinstance(entry, dict) else (None, None)
    shaped = isinstance(shares, list) and len(shares) == LEVELS and all(_within(s, 0, 1) for s in shares)
    if not shaped or abs(sum(entry["dist"]) - 1) > _ROUNDING:
        raise ValueError('expected "dist": the shares of scores 1 to 5, which add up to 1')
    if not _within(mean, 1, LEVELS):
        raise ValueError('expected "mean": a number from 1 to 5')
    return [*entry["dist"], entry["mean"]]


def _parse_attributes(entry: Any) -> list[float]:
    for key in ATTRIBUTE_KEYS:
        if not isinstance(entry, dict) or not _within(entry.get(key), -10, 10):
            raise ValueError(f'expected "{key}": a number from -10 to 10')
    return [entry[key] for key in ATTRIBUTE_KEYS]


def _parse_weight(entry: Any) -> list[float]:
    if not _within(entry, 0, 1e6):
        raise ValueError("expected a number from 0 to a million")
    return [entry]
