"""From a photograph to a network's input."""

import numpy as np
import torch
from PIL import Image
from torch import Tensor

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_DEVIATION = (0.229, 0.224, 0.225)


def square_pixels(photo: Image.Image, size: int) -> Tensor:
    """The whole photograph squeezed to (size, size, 3), uint8."""
    return torch.from_numpy(np.array(photo.resize((size, size), Image.Resampling.BILINEAR)))


def normalise(pixels: Tensor) -> Tensor:
    """(batch, H, W, 3) from 0 to 255 becomes a network's (batch, 3, H, W), still channels-last in memory."""
    # Filled on the device, because a CUDA graph cannot capture a copy from the host.
    constants = [torch.full((), value, device=pixels.device) for value in IMAGENET_MEAN + IMAGENET_DEVIATION]
    mean, deviation = 255 * torch.stack(constants).view(2, 3)
    return ((pixels - mean) / deviation).permute(0, 3, 1, 2)
