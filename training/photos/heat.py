"""Showing a map of weights on a photograph."""

import numpy as np
from PIL import Image, ImageOps
from torch import Tensor


def heat_overlay(photo: Image.Image, heat: Tensor) -> Image.Image:
    """`heat`, (rows, columns), stretched over a grey `photo`: dark blue at its least, yellow at its most."""
    values = heat.detach().float().cpu().numpy()
    values = (values - values.min()) / (np.ptp(values) or 1)
    levels = Image.fromarray(np.rint(255 * values).astype(np.uint8))
    colours = ImageOps.colorize(
        levels.resize(photo.size, Image.Resampling.BILINEAR), "#00004c", "#ff0", "#d03"
    )
    return Image.blend(photo.convert("L").convert("RGB"), colours, 0.6)
