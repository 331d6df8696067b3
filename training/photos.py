"""From a photograph's file to a network's input."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

SUFFIXES = (".jpg", ".jpeg", ".png", ".webp")
IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_DEVIATION = (0.229, 0.224, 0.225)


def read_photo(path: str | Path) -> Image.Image:
    """The upright photograph in 8-bit RGB."""
    try:
        with Image.open(path) as stored:
            photo = ImageOps.exif_transpose(stored)
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise ValueError(f"{path}: cannot be read as a photograph ({error})") from error
    if photo.mode.startswith("I;16"):  # Pillow would clip these to white
        photo = Image.fromarray((np.asarray(photo) >> 8).astype(np.uint8))
    return photo.convert("RGB")


def square_pixels(photo: Image.Image, size: int) -> Tensor:
    """The whole photograph squeezed to (size, size, 3), uint8."""
    return torch.from_numpy(np.array(photo.resize((size, size), Image.Resampling.BILINEAR)))


def normalise(pixels: Tensor) -> Tensor:
    """(batch, H, W, 3) from 0 to 255 becomes a network's (batch, 3, H, W), still channels-last in memory."""
    mean, deviation = 255 * torch.tensor([IMAGENET_MEAN, IMAGENET_DEVIATION], device=pixels.device)
    return ((pixels - mean) / deviation).permute(0, 3, 1, 2)
