"""COCO's instance annotations (Lin et al., 2014), of which COCO-minitrain is a selection."""

import contextlib
import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastcrop.training.data.labels import are_numbers, read_json
from fastcrop.training.runtime.extras import import_extra

COCO_CLASSES = 91  # a category's id is its class; 80 are in use
MAX_FILE_BYTES = 2**30
MAX_OBJECTS = 1000
# Where the downloads put things, most specific first.
TRAINING_FILES = ("instances_minitrain2017.json", "instances_train2017.json")
VALIDATION_FILES = ("instances_val2017.json",)
_FIGURES = ("ap", "ap_50", "ap_75", "ap_small", "ap_medium", "ap_large")
_Id = int | float | str


class Annotation(NamedTuple):
    bbox: list[float]  # left, top, width, height, in pixels
    category_id: int
    area: float
    iscrowd: int
    place: int = 0  # in the file's list


class Example(NamedTuple):
    name: str
    size: tuple[int, int]  # width, height
    annotations: list[Annotation]


def find_annotations(root: Path, names: Sequence[str]) -> Path | None:
    places = (folder / name for name in names for folder in (root / "annotations", root))
    return next((path for path in places if path.is_file()), None)


def find_images(root: Path, name: str) -> Path | None:
    return next((path for path in (root / "images" / name, root / name) if path.is_dir()), None)


def read_examples(path: Path) -> list[Example]:
    contents = read_json(path, MAX_FILE_BYTES, dropping=["segmentation"])
    examples: dict[_Id, Example] = {}
    for key, add in (("images", _add_image), ("annotations", _add_annotation)):
        if not isinstance(contents, dict) or not isinstance(contents.get(key), list):
            raise ValueError(f'{path}: expected a JSON object with a list under "{key}"')
        for index, entry in enumerate(contents[key]):
            try:
                add(entry if isinstance(entry, dict) else {}, index, examples)
            except ValueError as error:
                raise ValueError(f"{path}, {key}[{index}]: {error}, got {entry!r:.200}") from None
    if not examples:
        raise ValueError(f"{path} lists no images")
    return list(examples.values())


def _add_image(entry: dict[str, Any], _: int, examples: dict[_Id, Example]) -> None:
    key, name, size = entry.get("id"), entry.get("file_name"), [entry.get("width"), entry.get("height")]
    if not isinstance(key, _Id) or key in examples:
        raise ValueError('expected an "id" that no other image has')
    if not isinstance(name, str) or not name.isprintable():
        raise ValueError('expected a "file_name"')
    if not are_numbers(size, 2) or min(entry["width"], entry["height"]) < 1:
        raise ValueError('expected a "width" and a "height" in pixels')
    examples[key] = Example(name, (entry["width"], entry["height"]), [])


def _add_annotation(entry: dict[str, Any], place: int, examples: dict[_Id, Example]) -> None:
    key, category, crowd = entry.get("image_id"), entry.get("category_id"), entry.get("iscrowd", 0)
    if not isinstance(key, _Id) or key not in examples:
        raise ValueError('expected the "image_id" of one of the images')
    if category not in range(COCO_CLASSES):
        raise ValueError(f'expected a "category_id" from 0 to {COCO_CLASSES - 1}')
    if not are_numbers(entry.get("bbox"), 4):
        raise ValueError('expected a "bbox" of four numbers: left, top, width, height')
    area = entry.get("area", entry["bbox"][2] * entry["bbox"][3])
    if not are_numbers([area], 1) or crowd not in (0, 1):
        raise ValueError('expected a number for "area", and 0 or 1 for "iscrowd"')
    if len(examples[key].annotations) == MAX_OBJECTS:
        raise ValueError(f"expected at most {MAX_OBJECTS:,} boxes for an image")
    examples[key].annotations.append(
        Annotation(entry["bbox"], int(entry["category_id"]), area, int(crowd), place)
    )


def _has_area(annotation: Annotation, size: tuple[int, int]) -> bool:
    """Inside the image."""
    left, top, width, height = annotation.bbox
    return max(left, 0) < min(left + width, size[0]) and max(top, 0) < min(top + height, size[1])


def describe_empty_boxes(examples: Sequence[Example], path: Path) -> list[str]:
    """A sentence on the boxes that cannot be learnt or found, if there are any."""
    empty = [a for example in examples for a in example.annotations if not _has_area(a, example.size)]
    if not empty:
        return []
    first = min(empty, key=lambda annotation: annotation.place)
    return [
        f"Boxes with no area inside their image, which training leaves out: {len(empty):,} in {path}. "
        f"The first is annotations[{first.place}], whose left, top, width and height are {first.bbox}."
    ]


def training_boxes(example: Example) -> Tensor:
    """(objects, 5): corners as fractions, then the class. Crowds and boxes without area are left out."""
    kept = [a for a in example.annotations if not a.iscrowd and _has_area(a, example.size)]
    rows = torch.tensor([[*a.bbox, a.category_id] for a in kept]).float().view(-1, 5)
    rows[:, 2:4] += rows[:, :2]
    rows[:, :4] = (rows[:, :4] / torch.tensor(example.size * 2)).clamp(0, 1)
    return rows


def average_precisions(
    examples: Sequence[Example], corners: Tensor, scores: Tensor, classes: Tensor
) -> dict[str, float]:
    """COCO's box AP in percent, by pycocotools. A size of object that the images lack has no figure."""
    corners = corners.nan_to_num() * torch.tensor([example.size * 2 for example in examples])[:, None]
    boxes = torch.cat([corners[..., :2], corners[..., 2:] - corners[..., :2]], dim=-1)
    images = zip(boxes.tolist(), scores.nan_to_num().tolist(), classes.tolist(), strict=True)
    found = [
        [Annotation(b, c, b[2] * b[3], 0)._asdict() | {"score": s} for b, s, c in zip(*image, strict=True)]
        for image in images
    ]
    truth = [[annotation._asdict() for annotation in example.annotations] for example in examples]
    with contextlib.redirect_stdout(io.StringIO()):
        evaluation = import_extra("pycocotools.cocoeval").COCOeval(_indexed(truth), _indexed(found), "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return {name: 100 * float(ap) for name, ap in zip(_FIGURES, evaluation.stats, strict=False) if ap >= 0}


def _indexed(images: list[list[dict[str, Any]]]) -> Any:
    entries = [entry | {"image_id": index} for index, image in enumerate(images) for entry in image]
    for number, entry in enumerate(entries, start=1):  # pycocotools takes an id of 0 for no match
        entry["id"] = number
    coco = import_extra("pycocotools.coco").COCO()
    coco.dataset = {
        "images": [{"id": index} for index in range(len(images))],
        "categories": [{"id": category} for category in sorted({entry["category_id"] for entry in entries})],
        "annotations": entries,
    }
    coco.createIndex()
    return coco
