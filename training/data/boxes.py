"""Boxes along the last axis, in fractions of the image. Other axes broadcast.

A box is (centre x, centre y, width, height); its corners are (left, top, right, bottom).
"""

import torch
from torch import Tensor

_TINY = 1e-12  # only two empty boxes need it


def to_corners(boxes: Tensor) -> Tensor:
    centre, size = boxes.chunk(2, dim=-1)
    return torch.cat([centre - size / 2, centre + size / 2], dim=-1)


def from_corners(corners: Tensor) -> Tensor:
    low, high = corners.chunk(2, dim=-1)
    return torch.cat([(low + high) / 2, high - low], dim=-1)


def mirrored(corners: Tensor) -> Tensor:
    """The same boxes in the image flipped left to right."""
    left, top, right, bottom = corners.unbind(-1)
    return torch.stack([1 - right, top, 1 - left, bottom], dim=-1)


def iou(a: Tensor, b: Tensor) -> Tensor:
    """Intersection over union of two sets of corners."""
    intersection, union = _overlap(a, b)
    return intersection / union


def generalised_iou(a: Tensor, b: Tensor) -> Tensor:
    """IoU less the share of the enclosing box that neither covers (Rezatofighi et al., 2019)."""
    intersection, union = _overlap(a, b)
    hull = _area(torch.minimum(a[..., :2], b[..., :2]), torch.maximum(a[..., 2:], b[..., 2:]))
    return intersection / union - 1 + union / hull.clamp(min=_TINY)


def _overlap(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    intersection = _area(torch.maximum(a[..., :2], b[..., :2]), torch.minimum(a[..., 2:], b[..., 2:]))
    union = _area(a[..., :2], a[..., 2:]) + _area(b[..., :2], b[..., 2:]) - intersection
    return intersection, union.clamp(min=_TINY)


def _area(low: Tensor, high: Tensor) -> Tensor:
    width, height = (high - low).clamp(min=0).unbind(-1)
    return width * height
