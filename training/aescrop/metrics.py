"""Acc K/N: how often the K best predictions each land on one of an image's N best-rated crops."""

import torch
from torch import Tensor

from fastcrop.training.aescrop.boxes import iou
from fastcrop.training.aescrop.targets import Targets

HIT_IOU = 0.9
MOST_RETURNED = 4
TOP_RATED = (5, 10)


def accuracies(ranked: Tensor, targets: Targets) -> dict[str, float]:
    """Percentages "acc_K_N", and "acc_mean" over all of them, for (images, crops, 4) corners, best first.

    Exactly N crops count: a tie for the N-th place goes to the earlier line of the label file.
    """
    returned = ranked[:, :MOST_RETURNED, None].double()
    hits = iou(returned, targets.corners[:, None, : max(TOP_RATED)].double()) >= HIT_IOU
    figures = {
        f"acc_{k}_{n}": 100 * hits[:, :k, :n].any(-1).double().mean().item()
        for n in TOP_RATED
        for k in range(1, hits.shape[1] + 1)
    }
    return figures | {"acc_mean": sum(figures.values()) / len(figures)}


def constant_box_accuracies(targets: Targets) -> dict[str, float]:
    """The figures to beat: GAIC's largest candidate, which trims 1/24 from each side, for every answer."""
    box = torch.tensor([1, 1, 23, 23]) / 24
    return accuracies(box.expand(len(targets.corners), MOST_RETURNED, 4), targets)
