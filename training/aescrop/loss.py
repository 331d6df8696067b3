"""The set loss of detection and cropping, and the loss of anchored queries. Nothing is read on the host."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fastcrop.ops.assignment import UNMATCHED, assign
from fastcrop.ops.autocast import without_autocast
from fastcrop.training.aescrop.network import Detections, Predictions
from fastcrop.training.crops.ranking_loss import ranking_loss, standardised, weighted_losses
from fastcrop.training.crops.regions import kept_share
from fastcrop.training.data.boxes import from_corners, generalised_iou, iou, to_corners
from fastcrop.training.data.targets import Objects, Targets

GIOU_WEIGHT = FOCAL_WEIGHT = 0.4
FOCAL_ALPHA = 0.25
SOFT_LABEL_IOU = 0.85
_KEPT_GAIN, _AREA_COST = 5.0, 2.0


def set_losses(
    detections: Detections, objects: Objects, unmatched: Tensor | float = 0, count: Tensor | None = None
) -> dict[str, Tensor]:
    """The weighted "loss" and its three terms, each summed over layers and divided by the objects.

    A matched query's label is its object's class. Any other's is `unmatched`, broadcast to the logits.
    `count` is the number of objects in the whole step, where this batch is only a part of it.
    """
    boxes, logits = detections
    matches = assign(_matching_cost(detections, objects), objects.valid)
    matched, chosen = matches != UNMATCHED, matches.clamp(min=0)
    l1, giou = _box_losses(boxes, objects.corners[None].take_along_dim(chosen[..., None], dim=2))
    classes = objects.classes[None].take_along_dim(chosen, dim=2)
    one_hot = (classes[..., None] == torch.arange(logits.shape[-1], device=logits.device)).to(logits.dtype)
    labels = torch.where(matched[..., None], one_hot, unmatched)

    count = objects.valid.sum().clamp(min=1) if count is None else count
    # Multiplying by the mask lets a NaN in an unmatched box show in the loss, as it will in the gradient.
    l1, giou, focal = (term.sum() / count for term in (l1 * matched, giou * matched, _focal(logits, labels)))
    return {"loss": l1 + GIOU_WEIGHT * giou + FOCAL_WEIGHT * focal, "l1": l1, "giou": giou, "focal": focal}


def crop_losses(predictions: Predictions, targets: Targets, count: Tensor | None = None) -> dict[str, Tensor]:
    """Cropping is detection of one class, the good crops, with the soft labels of Jia et al. (2022)."""
    boxes, logits = predictions
    good = targets.good
    objects = Objects(targets.corners[:, : good.shape[1]], torch.zeros_like(good, dtype=torch.int64), good)
    soft_labels = _soft_labels(boxes, targets)
    return set_losses(Detections(boxes, logits[..., None]), objects, soft_labels[..., None], count)


def anchored_losses(
    scores: Tensor, importance: Tensor, targets: Targets, examples: Tensor
) -> dict[str, Tensor]:
    """Each query is anchored on a rated crop, so nothing is matched.

    The map of `importance` learns what raters would keep from a cruder score: the share of it in a crop.
    """
    wanted = standardised(targets.scores)
    with without_autocast(scores.device):
        kept = kept_share(importance, targets.corners)
    area = from_corners(targets.corners)[..., 2:].prod(-1)
    crude = _KEPT_GAIN * (kept - 0.8) - _AREA_COST * (area - 0.6)
    terms = {"ranking": ranking_loss(scores, wanted), "importance": ranking_loss(crude, wanted)}
    return weighted_losses(terms, {"ranking": 1.0, "importance": 0.5}, examples)


def _box_losses(boxes: Tensor, wanted_corners: Tensor) -> tuple[Tensor, Tensor]:
    l1 = (boxes - from_corners(wanted_corners)).abs().sum(-1)
    return l1, 1 - generalised_iou(to_corners(boxes), wanted_corners)


def _focal(logits: Tensor, labels: Tensor) -> Tensor:
    p = logits.sigmoid()
    miss = p * (1 - labels) + (1 - p) * labels
    balance = FOCAL_ALPHA * labels + (1 - FOCAL_ALPHA) * (1 - labels)
    return balance * miss**2 * F.binary_cross_entropy_with_logits(logits, labels, reduction="none")


@torch.no_grad()
def _matching_cost(detections: Detections, objects: Objects) -> Tensor:
    """What matching each query to each object adds to the loss: (layers, batch, queries, objects)."""
    boxes, logits = detections
    l1, giou = _box_losses(boxes[..., None, :], objects.corners[:, None])
    focal = _focal(logits, torch.ones_like(logits)) - _focal(logits, torch.zeros_like(logits))
    return (
        l1 + GIOU_WEIGHT * giou + FOCAL_WEIGHT * focal.take_along_dim(objects.classes[None, :, None], dim=3)
    )


@torch.no_grad()
def _soft_labels(boxes: Tensor, targets: Targets) -> Tensor:
    """A box that all but coincides with a rated crop earns up to 0.5, by that crop's score."""
    overlap, nearest = iou(to_corners(boxes)[..., None, :], targets.corners[:, None]).max(-1)
    scores = targets.scores[None].take_along_dim(nearest, dim=2)
    return torch.where(overlap >= SOFT_LABEL_IOU, ((scores - 2) / 3).clamp(0, 0.5), 0)
