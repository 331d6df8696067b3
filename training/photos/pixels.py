"""Decoded samples, at any depth, and what is done to them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from PIL import Image

from fastcrop.training.photos.libvips import VipsImage, from_array, to_array

Box = tuple[int, int, int, int]

# For each EXIF orientation: a clockwise turn, and whether a mirroring follows it.
_TURNS = {2: ("d0", True), 3: ("d180", False), 4: ("d180", True), 5: ("d90", True)}
_TURNS |= {6: ("d90", False), 7: ("d270", True), 8: ("d270", False)}
_LANCZOS = Image.Resampling.LANCZOS
_UNCHANGED_MODES = ("L", "LA", "RGB", "RGBA", "CMYK", "LAB")


@dataclass(frozen=True)
class Pixels:
    samples: np.ndarray  # (height, width, bands): 8 or 16 bits or, for grey, 32-bit integers or floats
    mode: str  # L, LA, RGB, RGBA, CMYK or LAB, whatever the depth

    @classmethod
    def of(cls, image: Image.Image) -> Self:
        """Without a palette or a transparent colour, neither of which survives resizing."""
        if image.mode.startswith(("I", "F")):
            grey = np.asarray(image)[..., None]
            grey = grey.astype(grey.dtype.newbyteorder("="), copy=False)
            if "transparency" not in image.info:
                return cls(grey, "L")
            alpha = (grey != image.info["transparency"]) * 0xFFFF
            return cls(np.dstack([grey, alpha]).astype(np.uint16), "LA")
        mode = "L" if image.mode in ("1", "L", "LA", "La") else "RGB"
        if image.has_transparency_data:
            mode += "A"
        elif image.mode in _UNCHANGED_MODES:
            mode = image.mode
        if mode == "LAB":  # as one array, a and b would be signed
            return cls(np.dstack([np.asarray(band) for band in image.split()]), mode)
        return cls(np.atleast_3d(np.asarray(image if image.mode == mode else image.convert(mode))), mode)

    @property
    def size(self) -> tuple[int, int]:
        return self.samples.shape[1], self.samples.shape[0]

    @property
    def has_alpha(self) -> bool:
        return self.mode in ("LA", "RGBA")

    @property
    def fits_pillow(self) -> bool:
        return self.mode == "L" or self.samples.dtype == np.uint8

    def image(self) -> Image.Image:
        """Samples that Pillow cannot hold keep their high byte."""
        if self.mode == "L":
            return Image.fromarray(self.samples[..., 0]).copy()  # or it would be read-only
        samples = self.samples if self.fits_pillow else (self.samples >> 8).astype(np.uint8)
        if self.mode == "LAB":
            return Image.merge("LAB", [Image.fromarray(samples[..., band]) for band in range(3)])
        return Image.frombytes(self.mode, self.size, np.ascontiguousarray(samples).data)

    def window(self, box: Box) -> Self:
        left, top, right, bottom = box
        return replace(self, samples=self.samples[top:bottom, left:right])

    def upright(self, orientation: int) -> Self:
        if orientation not in _TURNS:
            return self
        angle, mirrored = _TURNS[orientation]
        turned = from_array(self.samples).rot(angle)
        return replace(self, samples=to_array(turned.fliphor() if mirrored else turned))

    def shrunk(self, factor: int) -> Self:
        """By averaging blocks, which is much faster than a resize."""
        return self if factor <= 1 else self._resampled(lambda image: image.shrink(factor, factor))

    def resized(self, size: tuple[int, int]) -> Self:
        (width, height), (new_width, new_height) = self.size, size
        if size == self.size:
            return self
        if new_width > width or new_height > height:  # libvips enlarges up to half a pixel off centre
            return self._enlarged(size)
        return self._resampled(lambda image: image.resize(new_width / width, vscale=new_height / height))

    def _enlarged(self, size: tuple[int, int]) -> Self:
        if self.samples.dtype == np.uint8:
            return self.of(self.image().resize(size, _LANCZOS))

        def by_band(image: VipsImage) -> VipsImage:
            bands = (Image.fromarray(band) for band in to_array(image.cast("float")).transpose(2, 0, 1))
            return from_array(np.dstack([np.asarray(band.resize(size, _LANCZOS)) for band in bands]))

        return self._resampled(by_band)

    def _resampled(self, resample: Callable[[VipsImage], VipsImage]) -> Self:
        """Colours are weighted by their opacity, so that hidden ones cannot bleed in."""
        source = from_array(self.samples)
        if self.has_alpha:
            opaque = np.iinfo(self.samples.dtype).max
            image = resample(source.premultiply(max_alpha=opaque)).unpremultiply(max_alpha=opaque)
        else:
            image = resample(source)
        if image.format != source.format:
            image = image.rint().cast(source.format)
        return replace(self, samples=to_array(image))
