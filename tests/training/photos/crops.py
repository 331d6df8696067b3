"""Crops of a fixed box, saved without a model."""

from io import BytesIO

from PIL import Image

from fastcrop.training.photos.encoding import Encoder, Encoding
from fastcrop.training.photos.original import Cut, Original

BOX = (9, 5, 77, 59)
FORMATS = ["jpeg", "png", "webp", "avif", "tiff", "gif"]


def save(source, format=None, *, quality=None, box=BOX, size=None):
    """The file's contents, and what they leave out."""
    encoder = Encoder(Original(source), Encoding.parse(format, quality))
    (contents,) = encoder.files([Cut(box, size)], ["0" * 16])
    return contents, encoder.left_out


def crop_of(source, format=None, **options):
    return save(source, format, **options)[0]


def opened(contents):
    return Image.open(BytesIO(contents))


def encoded(image, format, **options):
    image.save(file := BytesIO(), format, **options)
    return file.getvalue()
