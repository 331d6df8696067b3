"""Photographs, cached at a network's size."""

from collections.abc import Sequence
from pathlib import Path

import torch
import torch.nn.functional as F

from fastcrop.training.data.cache import Arrays, Photos
from fastcrop.training.photos import read_photo, square_pixels
from fastcrop.training.saliency import spectral_saliency


def square_photos(
    paths: Sequence[Path], size: int, saliency_cells: int | None = None, *, allow_missing_end: bool = False
) -> Photos:
    """Each photograph's "pixels", its original "size" as (width, height), and any "saliency"."""

    def prepare(path: Path) -> Arrays:
        photo = read_photo(path, allow_missing_end=allow_missing_end)
        arrays = {"pixels": square_pixels(photo, size), "size": torch.tensor(photo.size)}
        if saliency_cells is not None:
            arrays["saliency"] = F.adaptive_avg_pool2d(spectral_saliency(photo), saliency_cells)
        return arrays

    settings = {"for": "aescrop", "size": size, "saliency": saliency_cells, "missing_end": allow_missing_end}
    return Photos(paths, prepare, settings)
