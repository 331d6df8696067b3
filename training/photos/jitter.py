"""Colour jitter for a whole batch, as one affine map of each image's colours."""

import math

import torch
from torch import Tensor

from fastcrop.ops.autocast import without_autocast

JITTER_DRAWS = 6
_LUMA = (0.299, 0.587, 0.114)


def jitter_colours(pixels: Tensor, random: Tensor) -> Tensor:
    """Saturation and contrast times 0.5 to 1.5, and hue within 18 degrees, each with probability 1/2.

    `random` is (batch, JITTER_DRAWS), uniform in [0, 1).
    """
    strength, chance = random.T.unflatten(0, (2, 3))
    saturation, hue, contrast = (strength - 0.5) * (chance < 0.5)
    with without_autocast(pixels.device):
        return adjust_colours(pixels, 1 + saturation, math.radians(36) * hue, 1 + contrast)


def adjust_colours(pixels: Tensor, saturation: Tensor, hue: Tensor, contrast: Tensor) -> Tensor:
    """`pixels` is (batch, H, W, 3) from 0 to 255; the rest hold one value an image, `hue` in radians."""
    saturation, hue, contrast = (amount.view(-1, 1, 1) for amount in (saturation, hue, contrast))
    colours = pixels.flatten(1, 2).float()
    identity = torch.eye(3, device=pixels.device)
    # Filled on the device: a CUDA graph cannot hold a copy from a list.
    to_grey = torch.stack([colours.new_full((3,), weight) for weight in _LUMA])
    # Rodrigues' rotation about the grey axis; a third of a turn takes red to green.
    cross = (identity.roll(1, 1) - identity.roll(-1, 1)) / math.sqrt(3)
    rotation = hue.cos() * identity + hue.sin() * cross + (1 - hue.cos()) / 3
    matrix = torch.lerp(to_grey, identity, saturation) @ rotation
    mean_grey = colours.mean(1, keepdim=True) @ matrix @ to_grey
    adjusted = torch.baddbmm((1 - contrast) * mean_grey, colours, contrast * matrix)
    return adjusted.clamp_(0, 255).view(pixels.shape)
