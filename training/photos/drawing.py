"""Drawing predictions on photographs, for a person to look at."""

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import Tensor


def draw_boxes(pixels: Tensor, **corners_by_colour: Tensor) -> Tensor:
    """`pixels` is (batch, H, W, 3) bytes; corners are (batch, boxes, 4), as fractions of the photograph."""
    pictures = [Image.fromarray(photo.numpy()) for photo in pixels]
    for colour, corners in corners_by_colour.items():
        for picture, boxes in zip(pictures, corners, strict=True):
            for box in (boxes.nan_to_num() * (torch.tensor(picture.size * 2) - 1)).tolist():
                ImageDraw.Draw(picture).rectangle(box, outline=colour, width=1 + picture.width // 256)
    return torch.from_numpy(np.stack([np.asarray(picture) for picture in pictures]))
