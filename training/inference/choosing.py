"""From a model's boxes and its map of what to keep, to a few distinct crops in whole pixels."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from fastcrop.training.crops.regions import kept_share
from fastcrop.training.data.boxes import iou
from fastcrop.training.inference.request import Request

MAX_OVERLAP = 0.75  # the IoU up to which two crops are distinct
_CLOSER = (0.85, 0.7, 0.55)  # the sides of further windows, for when the first ones run out
_ZOOM_STEPS = 4
_ZOOM_GAIN = 0.25  # the share of the map that shedding a window's whole area would be worth
_PLACES = {1: 65, 2: 13}  # along each axis, by the number of axes with room to slide
# A window is judged with its edges moved inwards by these parts of its side, and each result has a weight.
# So what lies just outside counts against it, as something cut, and what lies well inside counts extra.
_INSETS, _INSET_WEIGHTS = torch.tensor([[0, -0.06, 0.1, 0.25], [1.3, -0.3, 0.4, 0.2]], dtype=torch.float64)
_OFF_CENTRE_COST = 0.3  # of the squared distance from the middle of the model's best box


class Crop(NamedTuple):
    box: tuple[int, int, int, int]  # left, top, right, bottom, in pixels of the upright photograph
    score: float


class _Candidates(NamedTuple):
    boxes: Tensor  # (boxes, 4), in pixels
    merits: Tensor  # what they are ranked by
    scores: Tensor  # what a user is told


def check_keep(size: tuple[int, int], request: Request) -> None:
    if request.keep is not None and request.aspect is not None:
        width, height = sides = _largest_sides(*size, request.aspect)
        if not _holds(sides, request.keep):
            box = ",".join(map(str, request.keep))
            raise ValueError(f"keep {box} does not fit the largest window of that shape, {width}x{height}")


def choose_crops(
    corners: Tensor, scores: Tensor, importance: Tensor, size: tuple[int, int], request: Request
) -> list[Crop]:
    """The best distinct crops of a photograph of `size`.

    `corners` are the model's boxes, best first, as fractions. `importance` is a (rows, columns) map.
    """
    check_keep(size, request)
    crops: list[Crop] = []
    for boxes, merits, shown in _rounds(corners.double(), scores.double(), importance, size, request):
        for crop in crops:
            merits = _without(torch.tensor(crop.box), boxes, merits)
        while merits[best := int(merits.argmax())] > -math.inf:
            left, top, right, bottom = boxes[best].long().tolist()
            crops.append(
                Crop((left, top, right, bottom), min(float(shown[best]), crops[-1].score if crops else 1.0))
            )
            if len(crops) == request.top:
                return crops
            merits = _without(boxes[best], boxes, merits)
    return crops


def _without(chosen: Tensor, boxes: Tensor, merits: Tensor) -> Tensor:
    return merits.masked_fill(iou(boxes, chosen) > MAX_OVERLAP, -math.inf)


def _rounds(
    corners: Tensor, scores: Tensor, importance: Tensor, size: tuple[int, int], request: Request
) -> Iterator[_Candidates]:
    """The model's boxes, or the largest windows of the required shape; then ever closer windows."""
    frame = torch.tensor(size, dtype=torch.float64)
    hopeful = (scores > 0) | (scores == scores.max())  # many of a model's boxes have no chance at all
    boxes, scores = _in_pixels(corners[hopeful], frame, request), scores[hopeful]
    placer = _Placer(importance, frame, boxes[0], request)
    box_sides = (boxes[0, 2:] - boxes[0, :2]).tolist()
    if (aspect := request.aspect) is None:
        yield _Candidates(boxes, scores, scores)
        width, height = box_sides
        aspect, rounds = width / height, []
    else:
        width, height = _largest_sides(*size, aspect)
        rounds = [[1.0]]
        if request.zoom:  # as far as the model's own box goes
            closest = min(1, box_sides[0] / width, box_sides[1] / height)
            rounds = [torch.linspace(1, closest, _ZOOM_STEPS).tolist()]
    for scales in rounds + [[scale] for scale in _CLOSER]:
        sizes = [
            _largest_sides(math.ceil(scale * width), math.ceil(scale * height), aspect) for scale in scales
        ]
        if sizes := [sides for sides in sizes if request.keep is None or _holds(sides, request.keep)]:
            windows = torch.cat([placer.windows(sides) for sides in sizes])
            merits, kept = placer.judge(windows)
            areas = (windows[:, 2:] - windows[:, :2]).prod(1) / (width * height)
            yield _Candidates(windows, merits - _ZOOM_GAIN * areas, kept)


def _in_pixels(corners: Tensor, frame: Tensor, request: Request) -> Tensor:
    """A model's boxes, slid towards any focus and grown to hold any box to keep."""
    low = (corners[:, :2] * frame).round().minimum(frame - 1)
    high = (corners[:, 2:] * frame).round().maximum(low + 1)
    if request.focus is not None:
        sides = high - low
        low = (frame.new_tensor(request.focus) - sides / 2).round().clamp(min=0).minimum(frame - sides)
        high = low + sides
    if request.keep is not None:
        keep = frame.new_tensor(request.keep)
        low, high = low.minimum(keep[:2]), high.maximum(keep[2:])
    return torch.cat([low, high], 1)


class _Placer:
    """Where windows may lie in one photograph, and how good each place is."""

    def __init__(self, importance: Tensor, frame: Tensor, best_box: Tensor, request: Request) -> None:
        # Every cell gets a little weight, so that a blank map means no preference.
        weights = importance.double() + 1e-9
        self.weights, self.frame, self.request = weights / weights.sum(), frame, request
        self.middle = (best_box[:2] + best_box[2:]) / 2

    def windows(self, sides: tuple[int, int]) -> Tensor:
        extent = self.frame.new_tensor(sides)
        first, last = torch.zeros_like(extent), self.frame - extent
        if self.request.keep is not None:
            keep = self.frame.new_tensor(self.request.keep)
            first, last = first.maximum(keep[2:] - extent), last.minimum(keep[:2])
        if self.request.focus is not None:
            starts = (self.frame.new_tensor(self.request.focus) - extent / 2).clamp(first, last)[None]
        else:
            slides = (last > first).tolist()
            axes = [torch.linspace(0, 1, _PLACES[sum(slides)] if room else 1).double() for room in slides]
            starts = torch.lerp(first, last, torch.cartesian_prod(*axes))
        return torch.cat([starts.round(), starts.round() + extent], 1)

    def judge(self, windows: Tensor) -> tuple[Tensor, Tensor]:
        """Each window's merit, and the share of the map that it keeps."""
        low, high = (windows / self.frame.repeat(2)).chunk(2, dim=1)
        insets = _INSETS[:, None, None] * (high - low) * (high - low < 1)  # the frame's own edges cut nothing
        nested = torch.cat([low + insets, high - insets], dim=2)
        kept = kept_share(self.weights[None], nested)
        off_centre = ((low + high) / 2 - self.middle / self.frame).square().sum(1)
        return _INSET_WEIGHTS @ kept / _INSET_WEIGHTS.sum() * (1 - _OFF_CENTRE_COST * off_centre), kept[0]


def _largest_sides(width: int, height: int, aspect: float) -> tuple[int, int]:
    """Of a window of that shape, to the nearest pixel. No side is under a pixel."""
    if aspect < 1:
        height, width = _largest_sides(height, width, 1 / aspect)
    elif height - width / aspect > 0.5:
        height = max(1, round(width / aspect))
    elif width / aspect - height > 0.5:  # or it has the shape already
        width = round(height * aspect)
    return width, height


def _holds(sides: tuple[int, int], box: tuple[int, int, int, int]) -> bool:
    left, top, right, bottom = box
    return right - left <= sides[0] and bottom - top <= sides[1]
