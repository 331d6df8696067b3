"""Arrays of (height, width, bands) to and from libvips, which is loaded when it is first needed."""

import os
from functools import cache
from typing import Any

import numpy as np

VipsImage = Any

_STRIP_ROWS = 64
_DTYPES = {"uchar": np.uint8, "ushort": np.uint16, "int": np.int32, "float": np.float32}
_FORMATS = {np.dtype(dtype): name for name, dtype in _DTYPES.items()}


@cache
def vips() -> Any:
    try:
        import pyvips
    except (ImportError, OSError) as error:
        raise ImportError(
            f"photographs need libvips: pip install 'pyvips[binary]', or your system's package ({error})"
        ) from error
    pyvips.cache_set_max(0)  # its cache of operations would hold on to the last dozen photographs
    return pyvips


def load(loader: str, source: str | os.PathLike[str] | bytes, **options: Any) -> VipsImage:
    """Naming the loader keeps libvips from trying others. Rows must be read from top to bottom."""
    strictness = "error" if loader == "tiff" else "truncated"  # libtiff calls a missing strip an error
    options |= {"access": "sequential", "fail_on": strictness}
    if isinstance(source, bytes):
        return getattr(vips().Image, f"{loader}load_buffer")(source, **options)
    stream = vips().Source.new_from_file(os.fsencode(source))  # which takes no "[options]" from a name
    return getattr(vips().Image, f"{loader}load_source")(stream, **options)


def from_array(pixels: np.ndarray) -> VipsImage:
    height, width, bands = pixels.shape
    memory = np.ascontiguousarray(pixels).data
    return vips().Image.new_from_memory(memory, width, height, bands, _FORMATS[pixels.dtype])


def to_array(image: VipsImage) -> np.ndarray:
    """Computed on the calling thread: libvips's own would compete with ours, and do not survive a fork."""
    height, width = image.height, image.width
    pixels = np.empty((height, width, image.bands), _DTYPES[image.format])
    region = vips().Region.new(image)
    try:
        for top in range(0, height, _STRIP_ROWS):
            strip = pixels[top : top + _STRIP_ROWS]
            strip[:] = np.frombuffer(region.fetch(0, top, width, len(strip)), strip.dtype).reshape(
                strip.shape
            )
    except vips().Error as error:  # its message is shared by all threads, so may be another photograph's
        raise ValueError("its picture is damaged or truncated") from error
    return pixels
