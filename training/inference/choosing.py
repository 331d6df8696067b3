"""From a model's boxes to a few distinct crops of the required shape, in whole pixels."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastcrop.training.data.boxes import iou

MAX_OVERLAP = 0.75  # the IoU up to which two crops are distinct
_ZOOMS = (0.85, 0.7, 0.55)  # sides of the closer windows, for when the model's own boxes run out
_SLIDE = torch.linspace(0, 1, 33, dtype=torch.float64)[:, None].expand(-1, 2)  # only one axis has room
_ROAM = torch.cartesian_prod(_SLIDE[::8, 0], _SLIDE[::8, 0])
_EDGE_PENALTY = 0.2  # how much more weight a window needs at its box's edge than in the middle


class Crop(NamedTuple):
    box: tuple[int, int, int, int]  # left, top, right, bottom, in pixels of the upright photograph
    score: float


def choose_crops(
    corners: Tensor,
    scores: Tensor,
    size: tuple[int, int],
    *,
    top: int,
    aspect: float | None = None,
    weights: Tensor | None = None,
) -> list[Crop]:
    """The best `top` distinct crops of a photograph of `size`, from boxes given as fractions of it.

    `weights`, a (rows, columns) map of what matters, places any window that is smaller than its box.
    """
    hopeful = (scores > 0) | (scores == scores.max())  # half of a ranker's boxes have no chance at all
    corners, scores = corners[hopeful], scores[hopeful]
    crops: list[Crop] = []
    for windows, merits in _candidates(corners.double(), scores.double(), size, aspect, weights):
        for crop in crops:
            merits = _without(torch.tensor(crop.box), windows, merits)
        while (merit := merits.max().item()) >= 0:
            best = windows[merits.argmax()]
            left, upper, right, lower = best.long().tolist()
            crops.append(Crop((left, upper, right, lower), min(merit, crops[-1].score) if crops else merit))
            if len(crops) == top:
                return crops
            merits = _without(best, windows, merits)
    return crops


def _without(chosen: Tensor, windows: Tensor, merits: Tensor) -> Tensor:
    return merits.masked_fill(iou(windows, chosen) > MAX_OVERLAP, -1)


def _candidates(
    corners: Tensor, scores: Tensor, size: tuple[int, int], aspect: float | None, weights: Tensor | None
) -> Iterator[tuple[Tensor, Tensor]]:
    """Windows and their scores, in rounds: the largest that fit each box, then ever closer ones."""
    limit = torch.tensor(size, dtype=torch.float64)
    low = (corners[:, :2] * limit).round().minimum(limit - 1)
    high = (corners[:, 2:] * limit).round().maximum(low + 1)
    boxes = torch.cat([low, high], 1)
    if aspect is None:
        yield boxes, scores
    totals = _running_totals(weights)
    whole = _weight_inside(totals, boxes / limit.repeat(2))
    for zoom in _ZOOMS if aspect is None else (1, *_ZOOMS):
        places = (_SLIDE if zoom == 1 else _ROAM)[:, None]
        sides = _largest_sides(((high - low) * zoom).ceil(), aspect)
        start = low + (places * (high - low - sides)).round()
        windows = torch.cat([start, start + sides], 2)
        # Counting the middle twice keeps a subject away from the window's edge.
        middles = torch.cat([start + sides / 4, start + sides * 3 / 4], 2)
        kept, central = (_weight_inside(totals, part / limit.repeat(2)) for part in (windows, middles))
        off_centre = (2 * (start + sides / 2 - (low + high) / 2) / (high - low)).square().sum(2)
        appeal = (kept + central) / (1 + _EDGE_PENALTY * off_centre)
        share = kept.take_along_dim(appeal.argmax(0, keepdim=True), 0) / whole
        yield windows.flatten(0, 1), (scores * share * appeal / appeal.amax(0)).flatten()


def _largest_sides(room: Tensor, aspect: float | None) -> Tensor:
    """The longer side is rounded, which keeps the ratio closest. No side is under a pixel."""
    if aspect is None:
        return room
    if aspect < 1:
        return _largest_sides(room.flip(1), 1 / aspect).flip(1)
    width, height = room.unbind(1)
    height = height.minimum(((width + 0.5) / aspect).floor()).clamp(min=1)
    return torch.stack([width.minimum((height * aspect).round()), height], 1)


def _running_totals(weights: Tensor | None) -> Tensor:
    """A summed-area table. Every place gets a little weight, so that a blank map means no preference."""
    weights = torch.zeros(1, 1) if weights is None else weights / weights.max().clamp(min=1e-12)
    return F.pad((weights.double() + 1e-3).cumsum(0).cumsum(1), (1, 0, 1, 0))


def _weight_inside(totals: Tensor, corners: Tensor) -> Tensor:
    points = corners[..., [0, 1, 2, 3, 0, 3, 2, 1]].view(1, -1, 4, 2)
    values = F.grid_sample(totals[None, None], 2 * points - 1, align_corners=True)[0, 0]
    return (values[:, :2].sum(1) - values[:, 2:].sum(1)).clamp(min=1e-30).view(corners.shape[:-1])
