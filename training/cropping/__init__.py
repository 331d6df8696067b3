"""Photographs in, ranked crops out."""

from fastcrop.training.cropping.choosing import Crop
from fastcrop.training.cropping.cropper import Cropper, CropResult

__all__ = ["Crop", "CropResult", "Cropper"]
