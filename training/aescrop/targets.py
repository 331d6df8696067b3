"""Rated crops as tensors of one shape for every batch."""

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

    def select(self, indices: Tensor, device: torch.device) -> "Targets":
        return Targets(*(tensor[indices].to(device, non_blocking=True) for tensor in self))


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
