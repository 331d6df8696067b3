"""Build a stand-in for CADB from GAIC's rated crops: python -m tools.cadb_stand_in GAIC OUT

Each image is one crop, drawn at random, and its mean score is that crop's MOS. GAIC does not publish its
raters' single scores, so the distribution is the narrowest with that mean. There are no attributes or EMD
weights. The splits are GAIC's, so no two of them share a photograph.
"""

import json
import zlib
from argparse import ArgumentParser
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from fastcrop.training.data import cadb, gaic
from fastcrop.training.data.labels import SPLITS
from fastcrop.training.photos import read_photo
from fastcrop.training.sampnet.metrics import score_metrics
from fastcrop.training.sampnet.network import LEVELS


class Crop(NamedTuple):
    name: str
    score: float
    area: float  # as a share of the photograph's
    aspect: float


def narrowest_distribution(means: Tensor) -> Tensor:
    """Shares for the two scores on either side of each mean."""
    return (1 - (means[..., None] - torch.arange(1, LEVELS + 1)).abs()).clamp(min=0)


def write_crops(example: gaic.Example, count: int, folder: Path) -> Iterator[Crop]:
    photo = read_photo(example.photo)
    rated = gaic.read_crops(example.labels, *photo.size)
    generator = torch.Generator().manual_seed(zlib.crc32(example.photo.stem.encode()))
    for index in torch.randperm(len(rated), generator=generator)[:count].tolist():
        left, top, right, bottom = (rated[index, :4] * torch.tensor(photo.size * 2)).round().tolist()
        image, name = photo.crop((left, top, right, bottom)), f"{example.photo.stem}_{index}.jpg"
        image.save(folder / name, quality=90)
        area = image.width * image.height / (photo.width * photo.height)
        score = round(rated[index, 4].clamp(1, LEVELS).item(), 2)
        yield Crop(name, score, area, image.width / image.height)


def shape_baselines(root: Path, train: Sequence[Crop], test: Sequence[Crop]) -> dict[str, dict[str, float]]:
    """What a crop's shape says without its pixels: cubics fitted on `train`, measured on `test`."""

    def terms(crops: Sequence[Crop], fields: Sequence[str]) -> Tensor:
        values = torch.tensor([[getattr(crop, field) for field in fields] for crop in crops]).double().log()
        return torch.cat([torch.ones(len(crops), 1), values, values**2, values**3], dim=1)

    scores = torch.tensor([[crop.score] for crop in train]).double()
    labels, figures = cadb.read_labels(root, [crop.name for crop in test]), {}
    for fields in (["area"], ["aspect"], ["area", "aspect"]):
        fitted = terms(test, fields) @ torch.linalg.pinv(terms(train, fields)) @ scores
        distributions = narrowest_distribution(fitted[:, 0].clamp(1, LEVELS))
        figures[" and ".join(fields)] = score_metrics(distributions, labels)
    return figures


def build(source: Path, out: Path, crops_per_photo: int) -> dict[str, list[Crop]]:
    examples = {split: gaic.list_split(source, split) for split in SPLITS}
    out.mkdir(parents=True)  # refuses a folder that exists, which could be the real dataset
    (out / "images").mkdir()
    splits = {
        split: [crop for example in listed for crop in write_crops(example, crops_per_photo, out / "images")]
        for split, listed in examples.items()
    }
    scores = {
        crop.name: {"dist": narrowest_distribution(torch.tensor(crop.score)).tolist(), "mean": crop.score}
        for crops in splits.values()
        for crop in crops
    }
    (out / cadb.SCORES_FILE).write_text(json.dumps(scores))
    names = {split: [crop.name for crop in crops] for split, crops in splits.items()}
    (out / cadb.SPLIT_FILE).write_text(json.dumps(names))
    return splits


def main(argv: Sequence[str] | None = None) -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("gaic", type=Path, help="GAIC v1 or v2, as downloaded")
    parser.add_argument("out", type=Path, help="a new folder")
    parser.add_argument("--crops", type=int, default=8, metavar="N", help="of each photograph (default: 8)")
    args = parser.parse_args(argv)
    if args.crops < 1:
        parser.error(f"--crops must be at least 1, got {args.crops}")
    try:
        splits = build(args.gaic, args.out, args.crops)
    except (OSError, ValueError) as error:
        parser.exit(1, f"{error}\n")
    print(", ".join(f"{len(crops):,} {split}" for split, crops in splits.items()), f"images in {args.out}")
    for name, figures in shape_baselines(args.out, splits["train"], splits["test"]).items():
        print(f"Test, from {name} alone:", ", ".join(f"{key} {value:.3f}" for key, value in figures.items()))


if __name__ == "__main__":
    main()
