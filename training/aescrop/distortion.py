"""Stronger augmentation, without which a small model learns a thousand photographs by heart."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fastcrop.ops.autocast import without_autocast

DISTORTION_DRAWS = 16
_COLOUR_SPREAD = 0.5
_MOST_SHRINKING = 0.15
_SPARE_MARGIN = 1 / 12  # of half the side: no crop that GAIC's raters scored comes nearer to the frame


def distorted(images: Tensor, corners: Tensor, random: Tensor) -> tuple[Tensor, Tensor]:
    """Normalised images in other colours, a little smaller and moved, and their boxes moved with them.

    `random` is (batch, DISTORTION_DRAWS), uniform in [0, 1).
    """
    mixing, tint, shrinking, shift = (2 * random - 1).split([9, 3, 2, 2], dim=1)
    matrix = torch.eye(3, device=images.device) + _COLOUR_SPREAD * mixing.view(-1, 3, 3)
    scale = 1 + _MOST_SHRINKING * (shrinking + 1) / 2
    shift = shift * (scale - 1 + _SPARE_MARGIN)
    with without_autocast(images.device):
        images = torch.einsum("bij,bjhw->bihw", matrix, images) + _COLOUR_SPREAD * tint[..., None, None]
        grid = F.affine_grid(torch.cat([scale.diag_embed(), shift[..., None]], 2), [*images.shape], False)
        images = F.grid_sample(images, grid, "bilinear", "reflection", False)
    moved = (2 * corners - 1 - shift.repeat(1, 2)[:, None]) / scale.repeat(1, 2)[:, None]
    return images, (moved + 1) / 2
