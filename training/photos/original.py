"""A photograph to look at and to cut crops from, decoded as seldom and as small as can be."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from PIL import Image, ImageSequence

from fastcrop.training.photos.colour import eight_bit, to_srgb
from fastcrop.training.photos.formats import MAX_PIXELS, Source, name_of, open_photo
from fastcrop.training.photos.gain_maps import GainMap, read_gain_map
from fastcrop.training.photos.header import GAIN_MAP, read_header
from fastcrop.training.photos.pixels import Box, Pixels
from fastcrop.training.photos.reading import decode, upright

_SPARE_DETAIL = 1.5  # a resize starts from at least this many times its size
_OVERVIEW_SIDE = 600  # enough for a thumbnail of 400 pixels
_GLANCE_SIDE = 360
_JPEG_REDUCTIONS = (8, 4, 2, 1)


class Cut(NamedTuple):
    box: Box
    size: tuple[int, int] | None = None  # what it is resized to

    @property
    def box_size(self) -> tuple[int, int]:
        left, top, right, bottom = self.box
        return right - left, bottom - top

    @property
    def reduction(self) -> float:
        """How many times smaller the photograph may be decoded."""
        if self.size is None:
            return 1
        return max(
            1, min(old / new for old, new in zip(self.box_size, self.size, strict=True)) / _SPARE_DETAIL
        )


@dataclass
class Picture:
    """A crop, ready to be encoded."""

    frames: list[Pixels | Image.Image]
    durations: list[float] = field(default_factory=list)  # of an animation's frames, in milliseconds
    loop: int | None = None  # 0 is for ever
    gain_map: GainMap | None = None

    def images(self) -> list[Image.Image]:
        return [frame.image() if isinstance(frame, Pixels) else frame for frame in self.frames]


class Original:
    """Models see an overview whose scale depends on the file alone, so boxes never depend on what is saved.

    Small crops are cut from the overview too. Larger ones all come from one more detailed decoding.
    """

    def __init__(self, source: Source) -> None:
        self.source, self.header = source, read_header(source)
        self._scalable = self.header.format == "JPEG" and not isinstance(source, Image.Image)
        self._reduction = self._decodable(max(1, min(self.header.size) // _OVERVIEW_SIDE))
        self._decoded: dict[int, Pixels] = {}  # by reduction

    @property
    def held_pixels(self) -> int:
        return sum(pixels.size[0] * pixels.size[1] for pixels in list(self._decoded.values()))

    def glance(self, side: int) -> Image.Image:
        """Upright and in its own colours, with both sides at least `side` if the overview's are."""
        overview = self._overview()
        image = overview.shrunk(min(overview.size) // max(side, _GLANCE_SIDE)).image()
        return eight_bit(image) if image.mode[0] in "IF" else image

    def in_srgb(self, image: Image.Image) -> Image.Image:
        return to_srgb(image, self.header.profile)

    def release(self, *, but_for: Sequence[Cut] = ()) -> None:
        """Let go of the pixels that such cuts would not use. They are decoded again if need be."""
        needed = {self._reduction if cut.reduction >= self._reduction else 1 for cut in but_for}
        self._decoded = {key: pixels for key, pixels in self._decoded.items() if key in needed}

    def stills(self, cuts: Sequence[Cut], *, with_gain_map: bool = False) -> Iterator[Picture]:
        detailed = [cut for cut in cuts if cut.reduction < self._reduction]
        unresized = self._scalable and all(cut.size is None for cut in detailed)
        reduction = (
            self._decodable(min(cut.reduction for cut in detailed)) if self._scalable and detailed else 1
        )
        whole = None
        for cut in cuts:
            if cut in detailed and unresized:  # Pillow will encode it, so decoding there saves two copies
                whole = whole or self._decode_into_pillow()
                frame: Pixels | Image.Image = _window(whole, cut.box)
            else:
                frame = self._cut(self._at(reduction) if cut in detailed else self._overview(), cut)
            yield Picture([frame], gain_map=self._cut_gain_map(cut) if with_gain_map else None)

    def animations(self, cuts: Sequence[Cut]) -> list[Picture]:
        sizes = [self.header.size, *(cut.size for cut in cuts if cut.size)]
        if self.header.frames * max(width * height for width, height in sizes) > MAX_PIXELS:
            raise ValueError(f"{name_of(self.source)}: an animation may have {MAX_PIXELS:,} pixels in all")
        with open_photo(self.source) as stored:
            pictures = [Picture([], loop=stored.info.get("loop")) for _ in cuts]
            poster = bool(stored.info.get("default_image"))  # a PNG's first picture may not be a frame
            for index, frame in enumerate(ImageSequence.Iterator(stored)):
                pixels = Pixels.of(upright(frame))
                for picture, cut in zip(pictures, cuts, strict=True) if index >= poster else ():
                    picture.frames.append(self._cut(pixels, cut).image())
                    picture.durations.append(frame.info.get("duration", 0))
        return pictures

    def _decodable(self, most: float) -> int:
        return next(factor for factor in _JPEG_REDUCTIONS if factor <= most) if self._scalable else int(most)

    def _overview(self) -> Pixels:
        if not self._scalable and self._reduction not in self._decoded:
            self._decoded[self._reduction] = self._at(1).shrunk(self._reduction)
        return self._at(self._reduction)

    def _at(self, reduction: int) -> Pixels:
        if reduction not in self._decoded:
            with open_photo(self.source) as stored:
                self._decoded[reduction] = decode(self.source, stored, reduction)
        return self._decoded[reduction]

    def _decode_into_pillow(self) -> Image.Image:
        with open_photo(self.source) as stored:
            stored.load()
            return upright(stored)

    def _cut(self, pixels: Pixels, cut: Cut) -> Pixels:
        """`pixels` are the whole photograph at any scale."""
        scales = [new / old for old, new in zip(self.header.size, pixels.size, strict=True)]
        left, top, right, bottom = (
            round(edge * scale) for edge, scale in zip(cut.box, scales * 2, strict=True)
        )
        window = pixels.window((left, top, right, bottom))
        return window if cut.size is None else window.resized(cut.size)

    @cached_property
    def _gain_map(self) -> GainMap | None:
        if GAIN_MAP not in self.header.extras or isinstance(self.source, Image.Image) or not self._scalable:
            return None
        return read_gain_map(self.source, self.header.orientation)

    def _cut_gain_map(self, cut: Cut) -> GainMap | None:
        """As many times coarser than the crop as it was than the photograph."""
        if (whole := self._gain_map) is None:
            return None
        scale = whole.pixels.size[0] / self.header.size[0]
        width, height = (max(1, round(side * scale)) for side in cut.size or cut.box_size)
        region = tuple(
            edge * side / full
            for edge, side, full in zip(cut.box, whole.pixels.size * 2, self.header.size * 2, strict=True)
        )
        resized = whole.pixels.image().resize((width, height), Image.Resampling.BILINEAR, region)  # type: ignore[arg-type]
        return replace(whole, pixels=Pixels.of(resized))


def _window(image: Image.Image, box: Box) -> Image.Image:
    """`Image.crop`, which would apply Pillow's pixel limit."""
    left, top, right, bottom = box
    window = Image.new(image.mode, (right - left, bottom - top), None)
    window.paste(image, (-left, -top))
    return window
