"""Photographs in, ranked crops or composition scores out."""

from fastcrop.training.inference.choosing import Crop
from fastcrop.training.inference.cropper import Cropper, CropResult
from fastcrop.training.inference.scorer import Scorer

__all__ = ["Crop", "CropResult", "Cropper", "Scorer"]
