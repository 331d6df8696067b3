"""The second picture in an Ultra HDR JPEG, which says how much brighter an HDR screen shows each place."""

from dataclasses import dataclass
from typing import Any

from fastcrop.training.photos import libvips
from fastcrop.training.photos.formats import File
from fastcrop.training.photos.pixels import Pixels

_PICTURE = "gainmap-data"


@dataclass(frozen=True)
class GainMap:
    pixels: Pixels
    fields: dict[str, tuple[int, Any]]  # libvips's type and value for each of its parameters

    def attach_to(self, image: libvips.VipsImage, quality: int) -> None:
        for name, (kind, value) in self.fields.items():
            image.set_type(kind, name, value)
        picture = libvips.from_array(self.pixels.samples).copy(
            interpretation="b-w" if self.pixels.mode == "L" else "srgb"
        )
        encoded = picture.jpegsave_buffer(Q=quality, subsample_mode="off", keep="none")
        image.set_type(libvips.vips().GValue.blob_type, _PICTURE, encoded)


def read_gain_map(source: File, orientation: int) -> GainMap | None:
    """Upright. None if this JPEG has no gain map that libvips can read."""
    try:
        header = libvips.load("uhdr", source)
        samples = libvips.to_array(libvips.load("jpeg", header.get(_PICTURE)))
    except (libvips.vips().Error, AttributeError, ValueError):  # a system's libvips may have no such loader
        return None
    names = [name for name in header.get_fields() if name.startswith("gainmap-") and name != _PICTURE]
    pixels = Pixels(samples, "L" if samples.shape[2] == 1 else "RGB").upright(orientation)
    return GainMap(pixels, {name: (header.get_typeof(name), header.get(name)) for name in names})
