"""The set loss, for all decoder layers at once, with the soft labels of Jia et al. (2022)."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fastcrop.training.aescrop.boxes import from_corners, generalised_iou, iou, to_corners
from fastcrop.training.aescrop.matching import UNMATCHED, assign
from fastcrop.training.aescrop.network import Predictions
from fastcrop.training.aescrop.targets import Targets

GIOU_WEIGHT = FOCAL_WEIGHT = 0.4
FOCAL_ALPHA = 0.25
SOFT_LABEL_IOU = 0.85


def crop_losses(predictions: Predictions, targets: Targets) -> dict[str, Tensor]:
    """The weighted "loss" and its three terms, each summed over layers and divided by the good crops."""
    boxes, logits = predictions
    matches = assign(_matching_cost(predictions, targets), targets.good)
    matched = matches != UNMATCHED
    wanted = targets.corners[None].take_along_dim(matches.clamp(min=0)[..., None], dim=2)
    l1, giou = _box_losses(boxes, wanted)
    labels = torch.where(matched, 1, _soft_labels(boxes, targets))

    count = targets.good.sum().clamp(min=1)
    # Multiplying by the mask lets a NaN in an unmatched box show in the loss, as it will in the gradient.
    l1, giou, focal = (term.sum() / count for term in (l1 * matched, giou * matched, _focal(logits, labels)))
    return {"loss": l1 + GIOU_WEIGHT * giou + FOCAL_WEIGHT * focal, "l1": l1, "giou": giou, "focal": focal}


def _box_losses(boxes: Tensor, wanted_corners: Tensor) -> tuple[Tensor, Tensor]:
    l1 = (boxes - from_corners(wanted_corners)).abs().sum(-1)
    return l1, 1 - generalised_iou(to_corners(boxes), wanted_corners)


def _focal(logits: Tensor, labels: Tensor) -> Tensor:
    p = logits.sigmoid()
    miss = p * (1 - labels) + (1 - p) * labels
    balance = FOCAL_ALPHA * labels + (1 - FOCAL_ALPHA) * (1 - labels)
    return balance * miss**2 * F.binary_cross_entropy_with_logits(logits, labels, reduction="none")


@torch.no_grad()
def _matching_cost(predictions: Predictions, targets: Targets) -> Tensor:
    """What matching each query to each good crop adds to the loss: (layers, batch, queries, crops)."""
    boxes, logits = predictions
    l1, giou = _box_losses(boxes[..., None, :], targets.corners[:, None, : targets.good.shape[1]])
    focal = _focal(logits, torch.ones_like(logits)) - _focal(logits, torch.zeros_like(logits))
    return l1 + GIOU_WEIGHT * giou + FOCAL_WEIGHT * focal[..., None]


@torch.no_grad()
def _soft_labels(boxes: Tensor, targets: Targets) -> Tensor:
    """A box that all but coincides with a rated crop earns up to 0.5, by that crop's score."""
    overlap, nearest = iou(to_corners(boxes)[..., None, :], targets.corners[:, None]).max(-1)
    scores = targets.scores[None].take_along_dim(nearest, dim=2)
    return torch.where(overlap >= SOFT_LABEL_IOU, ((scores - 2) / 3).clamp(0, 0.5), 0)
