"""Cropping's metrics. `Scores` hold a value for each image, and a figure is their mean."""

import torch
from torch import Tensor

from fastcrop.training.data.boxes import iou
from fastcrop.training.data.targets import Targets

Scores = dict[str, Tensor]

HIT_IOU = 0.9
MOST_RETURNED = 4
TOP_RATED = (5, 10)
TIE_RULES = {
    "exact": "exactly N crops count, and a tie goes to the earlier line of the label file",
    "all": "every crop tied with the N-th counts",
}


def accuracy_scores(ranked: Tensor, targets: Targets, ties: str = "exact") -> Scores:
    """Acc K/N: the percentage of the K best predictions that land on one of the N best-rated crops.

    `ranked` is (images, crops, 4) corners, best first. "acc_mean_N" is the mean over K, "acc_mean" over all.
    Acc K/N can be raised without better crops, so "rater_score" stands beside it: the mean opinion score of
    the rated crop that the best prediction overlaps most.
    """
    if ties not in TIE_RULES:
        raise ValueError(f"ties must be one of {', '.join(TIE_RULES)}, got {ties!r}")
    overlaps = iou(ranked[:, :MOST_RETURNED, None].double(), targets.corners[:, None].double())
    hits = overlaps >= HIT_IOU
    returned, places = torch.arange(1, hits.shape[1] + 1), torch.arange(hits.shape[2])
    scores: Scores = {}
    for n in TOP_RATED:
        counted = places[None] < n if ties == "exact" else targets.scores >= targets.scores[:, :n][:, -1:]
        shares = 100 * (hits & counted[:, None]).any(-1).double().cumsum(1) / returned
        scores |= {f"acc_{k}_{n}": share for k, share in enumerate(shares.T, start=1)}
        scores[f"acc_mean_{n}"] = shares.mean(1)
    scores["acc_mean"] = torch.stack([scores[f"acc_mean_{n}"] for n in TOP_RATED]).mean(0)
    nearest = overlaps[:, 0].argmax(1, keepdim=True)
    return scores | {"rater_score": targets.scores.take_along_dim(nearest, dim=1)[:, 0].double()}


def overlap_scores(ranked: Tensor, corners: Tensor) -> Scores:
    """The best prediction against the crop that it overlaps most: IoU, and its edges' mean offset."""
    best, corners = ranked[:, :1].double(), corners.double()
    overlap, nearest = iou(best, corners).max(1)
    offsets = best - corners.take_along_dim(nearest[:, None, None], dim=1)
    return {"iou": overlap, "displacement": offsets.abs().mean((1, 2))}


def constant_box(images: int) -> Tensor:
    """The answer to beat: GAIC's largest candidate, which trims 1/24 from each side, at every rank."""
    return (torch.tensor([1, 1, 23, 23]) / 24).expand(images, MOST_RETURNED, 4)


def means(scores: Scores) -> dict[str, float]:
    return {name: values.mean().item() for name, values in scores.items()}


def accuracies(ranked: Tensor, targets: Targets, ties: str = "exact") -> dict[str, float]:
    return means(accuracy_scores(ranked, targets, ties))


def constant_box_accuracies(targets: Targets, ties: str = "exact") -> dict[str, float]:
    return accuracies(constant_box(len(targets.corners)), targets, ties)
