"""Rated crops and objects, as tensors of one shape for every batch."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

GOOD_SCORE = 4.0


class Targets(NamedTuple):
    """Each image's crops, best first and in their given order within a tie, then empty boxes."""

    corners: Tensor  # (images, crops, 4): left, top, right, bottom, as fractions
    scores: Tensor  # (images, crops): mean opinion scores, and -inf for padding
    good: Tensor  # (images, most good crops of any image): which leading crops are there to be matched


def pad_targets(crops: Sequence[Tensor]) -> Targets:
    """From one (crops, 5) tensor an image: corners, then the score.

    Crops that score 4 or more are good. Where none does, those tied for the best score stand in.
    """
    slots = max(1, *(len(rows) for rows in crops))
    corners, scores = torch.zeros(len(crops), slots, 4), torch.full((len(crops), slots), -torch.inf)
    for index, rows in enumerate(crops):
        rows = rows[rows[:, 4].argsort(descending=True, stable=True)]
        corners[index, : len(rows)], scores[index, : len(rows)] = rows[:, :4], rows[:, 4]
    good = scores.isfinite() & (scores >= scores[:, :1].clamp(max=GOOD_SCORE))
    return Targets(corners, scores, good[:, : max(1, int(good.sum(1).max()))])


class Objects(NamedTuple):
    """Each image's boxes, then empty ones."""

    corners: Tensor  # (images, objects, 4): left, top, right, bottom, as fractions
    classes: Tensor  # (images, objects), int64
    valid: Tensor  # (images, objects): False for padding


def pad_objects(boxes: Sequence[Tensor]) -> Objects:
    """From one (objects, 5) tensor an image: corners, then the class."""
    slots = max(1, *(len(rows) for rows in boxes))
    padded, valid = torch.zeros(len(boxes), slots, 5), torch.zeros(len(boxes), slots, dtype=torch.bool)
    for index, rows in enumerate(boxes):
        padded[index, : len(rows)], valid[index, : len(rows)] = rows, True
    return Objects(padded[..., :4], padded[..., 4].long(), valid)
