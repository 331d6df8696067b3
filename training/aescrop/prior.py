"""Attention priors: one weight for each cell of the encoder's grid, (batch, rows, columns)."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fastcrop.ops.autocast import without_autocast
from fastcrop.training.backbones import VMamba

Grid = tuple[int, int]


def saliency_prior(saliency: Tensor, grid: Grid) -> Tensor:
    """Area means of a (batch, 1, h, w) map."""
    rows, columns = (
        _pooling(*sizes, saliency.device) for sizes in zip(saliency.shape[2:], grid, strict=True)
    )
    maps = saliency[:, 0].float()
    low = _range(maps)[0]  # taken out, so that rounding cannot ripple a flat map
    with without_autocast(saliency.device):
        return _uniform_if_flat(rows.T @ (maps - low) @ columns + low)


def _pooling(pixels: int, cells: int, device: torch.device) -> Tensor:
    """Adaptive average pooling as a (pixels, cells) matrix. PyTorch's own exports with a fixed window."""
    pixel, cell = torch.arange(pixels, device=device)[:, None], torch.arange(cells, device=device)
    inside = ((pixel + 1) * cells > cell * pixels) & (pixel * cells < (cell + 1) * pixels)
    return inside / inside.sum(0)


@torch.no_grad()
def composition_prior(classifier: VMamba, images: Tensor, grid: Grid, *, top_class: bool = False) -> Tensor:
    """MCAB: the classes' Grad-CAM maps at image size, each scaled to [0, 1], mixed by probability.

    The head averages the map and is linear, so a class's Grad-CAM is ReLU(its weights . features) up
    to a factor that the scaling removes. Enlarging, scaling and pooling are all affine, so the maps
    stay at their own size: only their extremes are read at image size.

    With `top_class`, the most probable class's map stands alone.
    """
    features = classifier.forward_features(images)
    with without_autocast(images.device):
        weight, bias = (parameter.float() for parameter in classifier.classifier.head.parameters())
        evidence = torch.einsum("bhwk,ck->bchw", features.float(), weight)
        probabilities = (evidence.mean((2, 3)) + bias).softmax(1)
        if top_class:
            winners = probabilities.argmax(1, keepdim=True)
            probabilities = torch.zeros_like(probabilities).scatter(1, winners, 1.0)
        (row_probes, row_pool), (column_probes, column_pool) = (
            _resampling(cells, pixels, pooled, images.device)
            for cells, pixels, pooled in zip(evidence.shape[2:], images.shape[2:], grid, strict=True)
        )
        maps = _scaled(evidence.relu(), row_probes, column_probes)
        mixture = _scaled((probabilities[..., None, None] * maps).sum(1), row_probes, column_probes)
        return _uniform_if_flat((row_pool.T @ mixture @ column_pool).clamp(min=0))


def _resampling(cells: int, pixels: int, pooled: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Matrices that enlarge one axis bilinearly, then either probe it or average it into `pooled` cells.

    The enlarged map is linear between cell centres, so its extremes are at the pixels beside them.
    """
    enlarge = F.interpolate(torch.eye(cells, device=device)[None], pixels, mode="linear")[0]
    centres = (torch.arange(cells, device=device) + 0.5) * (pixels / cells) - 0.5
    beside = torch.cat([centres.floor(), centres.ceil()]).long()
    return enlarge[:, beside], enlarge @ _pooling(pixels, pooled, device)


def _scaled(maps: Tensor, row_probes: Tensor, column_probes: Tensor) -> Tensor:
    """Shift and scale maps so that their enlargements span [0, 1]. A flat map becomes zeros."""
    maps = maps - _range(maps)[0]  # makes a flat map exactly zero, where rounding cannot ripple it
    low, high = _range(row_probes.T @ maps @ column_probes)
    return (maps - low) / torch.where(high > low, high - low, 1)


def _range(maps: Tensor) -> tuple[Tensor, Tensor]:
    return maps.amin((-2, -1), keepdim=True), maps.amax((-2, -1), keepdim=True)


def _uniform_if_flat(prior: Tensor) -> Tensor:
    """A flat map means no preference, even a map of zeros, which would otherwise exclude every key."""
    low, high = _range(prior)
    return torch.where(low == high, 1, prior)
