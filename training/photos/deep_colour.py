"""Colour at 16 bits a channel, of which Pillow reads only the high byte and writes none."""

import re
import struct
import sys
import zlib
from collections.abc import Mapping
from io import BytesIO
from typing import Any

import numpy as np
from PIL import Image, ImageFile, ImageOps
from PIL.PngImagePlugin import putchunk

from fastcrop.training.photos.formats import Source, decode, open_photo
from fastcrop.training.photos.reading import upright

_OTHER_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
_SIGNATURE_END, _HEADER_END = 8, 33
_FILTER_UP = 2


def is_deep(source: Source, stored: Image.Image) -> bool:
    """Asked before decoding. A caller's own image has no file to read again."""
    if stored is source or not isinstance(stored, ImageFile.ImageFile) or not stored.tile:
        return False
    layout = str(_arguments(stored.tile[0].args)[0])
    return bool(re.fullmatch("RGB[AX]?;16[BLN]", layout)) and "transparency" not in stored.info


def read_low_bytes(source: Source) -> Image.Image:
    """Told the wrong byte order, the decoder keeps the other half of each sample."""
    with open_photo(source) as stored:
        assert isinstance(stored, ImageFile.ImageFile)
        for index, tile in enumerate(stored.tile):
            layout, *others = _arguments(tile.args)
            stored.tile[index] = tile._replace(args=(layout[:-1] + _OTHER_ORDER[layout[-1]], *others))
        return upright(decode(stored))


def encode_png(
    high: Image.Image, low: Image.Image, size: tuple[int, int] | None, metadata: Mapping[str, Any]
) -> bytes:
    samples = np.asarray(high).astype(np.uint16) << 8 | np.asarray(low)
    if size is not None:
        samples = _fit(samples, size)
    height, width, channels = samples.shape
    rows = samples.astype(">u2").view(np.uint8).reshape(height, -1)
    filtered = np.insert(np.diff(rows, axis=0, prepend=np.uint8(0)), 0, _FILTER_UP, axis=1)

    template = BytesIO()  # Pillow writes the metadata's chunks
    Image.new(high.mode, (1, 1)).save(template, "PNG", **metadata)
    chunks = template.getvalue()
    file = BytesIO()
    file.write(chunks[:_SIGNATURE_END])
    putchunk(file, b"IHDR", struct.pack(">IIBB3x", width, height, 16, 2 if channels == 3 else 6))
    file.write(chunks[_HEADER_END : chunks.rindex(b"IDAT") - 4])
    compressor = zlib.compressobj()
    for row in filtered:
        if compressed := compressor.compress(row):
            putchunk(file, b"IDAT", compressed)
    putchunk(file, b"IDAT", compressor.flush())
    putchunk(file, b"IEND")
    return file.getvalue()


def _fit(samples: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Colours are weighted by their opacity, so that hidden ones cannot bleed in."""

    def fit(plane: np.ndarray) -> np.ndarray:
        return np.asarray(ImageOps.fit(Image.fromarray(plane), size, Image.Resampling.LANCZOS))

    opacity = samples[..., 3].astype("f") if samples.shape[2] == 4 else np.ones(samples.shape[:2], "f")
    alpha = fit(opacity)
    planes = [fit(samples[..., channel] * opacity) / np.maximum(alpha, 0.5) for channel in range(3)]
    return np.rint(np.stack([*planes, alpha][: samples.shape[2]], 2)).clip(0, 2**16 - 1).astype(np.uint16)


def _arguments(tile_arguments: Any) -> tuple[Any, ...]:
    return tile_arguments if isinstance(tile_arguments, tuple) else (tile_arguments,)
