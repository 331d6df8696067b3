"""From photographs' files to a network's input, and from its answers back to files."""

from fastcrop.training.photos.formats import MAX_PIXELS, SUFFIXES, Source
from fastcrop.training.photos.reading import read_photo
from fastcrop.training.photos.tensors import normalise, square_pixels

__all__ = ["MAX_PIXELS", "SUFFIXES", "Source", "normalise", "read_photo", "square_pixels"]
