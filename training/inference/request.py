"""What a caller asks for, checked."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, Self

from fastcrop.training.photos import MAX_PIXELS
from fastcrop.training.photos.encoding import Encoding
from fastcrop.training.photos.marks import digest
from fastcrop.training.photos.original import Cut
from fastcrop.training.photos.pixels import Box

Aspect = str | float | tuple[float, float]
Size = str | tuple[int, int]
Place = str | Sequence[float]  # a point or a box

MAX_TOP = 100
_MAX_SIDE = 65_500  # JPEG's


@dataclass(frozen=True)
class Request:
    top: int
    aspect: float | None  # width over height
    size: tuple[int, int] | None
    zoom: bool = False
    focus: tuple[float, float] | None = None  # in pixels of the upright photograph, as `keep` is
    keep: tuple[int, int, int, int] | None = None
    enlarge: bool = True  # whether a crop that is smaller than `size` is

    @classmethod
    def parse(
        cls,
        top: int = 1,
        aspect: Aspect | None = None,
        size: Size | None = None,
        zoom: bool = False,
        focus: Place | None = None,
        keep: Place | None = None,
        enlarge: bool = True,
    ) -> Self:
        if not isinstance(top, Integral) or not 1 <= top <= MAX_TOP:
            raise ValueError(f"top must be from 1 to {MAX_TOP}, got {top!r}")
        ratio = None if aspect is None else _ratio(aspect)
        pixels = None if size is None else _pixels(size)
        if pixels is not None:
            if ratio is not None and not _same_shape(ratio, pixels):
                raise ValueError(
                    f"aspect {aspect!r} is not the shape of size {size!r}: give only one of them"
                )
            ratio = pixels[0] / pixels[1]
        point, box = None if focus is None else _point(focus), None if keep is None else _box(keep)
        return cls(top, ratio, pixels, bool(zoom), point, box, bool(enlarge))

    @classmethod
    def for_shapes(cls, aspects: Sequence[Aspect], sizes: Sequence[Size], **options: Any) -> dict[str, Self]:
        """One for each shape, by a label such as "400x300" or "16-9". A size stands for its aspect."""
        requests = {"{}x{}".format(*_pixels(size)): cls.parse(size=size, **options) for size in sizes}
        for aspect in aspects:
            request = cls.parse(aspect=aspect, **options)
            covered = any(_same_shape(_ratio(aspect), _pixels(size)) for size in sizes)
            if not covered and request not in requests.values():
                requests["-".join(f"{number:.10g}" for number in _numbers(aspect))] = request
        return requests or {"": cls.parse(**options)}

    def cut(self, box: Box) -> Cut:
        """That box, at the size that it is saved at."""
        (width, height), size = Cut(box).box_size, self.size
        too_small = size is not None and (width < size[0] or height < size[1])
        return Cut(box, None if size == (width, height) or (too_small and not self.enlarge) else size)

    def likely_cut(self, width: int, height: int) -> Cut:
        """A guess, before the model has answered, at how much detail will be needed."""
        return self.cut(
            (0, 0, width // 2, height // 2) if self.zoom or self.top > 1 else (0, 0, width, height)
        )

    def digest(self, encoding: Encoding) -> str:
        """Of all that decides what the file of a given rank and format holds."""
        return digest(
            (self.aspect, self.size, self.zoom, self.focus, self.keep, self.enlarge, encoding.quality)
        )

    def check_inside(self, width: int, height: int) -> None:
        for name, place in ("focus", self.focus), ("keep", self.keep):
            if place is not None and (place[-2] > width or place[-1] > height):
                shown = ",".join(f"{number:g}" for number in place)
                raise ValueError(f"{name} {shown} is not inside its {width}x{height} pixels")


def _same_shape(aspect: float, size: tuple[int, int]) -> bool:
    return math.isclose(aspect, size[0] / size[1], rel_tol=0.01)


def _point(focus: Place) -> tuple[float, float]:
    match _numbers(focus, ","):
        case [x, y] if 0 <= x < math.inf and 0 <= y < math.inf:
            return x, y
    raise ValueError(f"focus must be x and y in pixels such as 800,450, got {focus!r}")


def _box(keep: Place) -> tuple[int, int, int, int]:
    match _numbers(keep, ","):
        case [left, top, right, bottom] if 0 <= left < right < math.inf and 0 <= top < bottom < math.inf:
            return math.floor(left), math.floor(top), math.ceil(right), math.ceil(bottom)
    raise ValueError(f"keep must be left, top, right and bottom in pixels such as 40,0,900,700, got {keep!r}")


def _ratio(aspect: Aspect) -> float:
    match _numbers(aspect):
        case [ratio] if 0 < ratio < math.inf:
            return ratio
        case [width, height] if height > 0 and 0 < width / height < math.inf:
            return width / height
    raise ValueError(f"aspect must be a positive width and height such as 16:9, got {aspect!r}")


def _pixels(size: Size) -> tuple[int, int]:
    sides = _numbers(size)
    if len(sides) != 2 or not all(side.is_integer() and side >= 1 for side in sides):
        raise ValueError(f"size must be a width and height in pixels such as 1200x630, got {size!r}")
    if max(sides) > _MAX_SIDE or math.prod(sides) > MAX_PIXELS:
        raise ValueError(f"size may have {_MAX_SIDE:,} pixels a side and {MAX_PIXELS:,} in all, got {size!r}")
    return int(sides[0]), int(sides[1])


def _numbers(value: Aspect | Size | Place, separators: str = "[:/xX\N{MULTIPLICATION SIGN}]") -> list[float]:
    """Empty if `value` is not made of numbers."""
    parts = re.split(separators, value) if isinstance(value, str) else value
    try:
        return [float(part) for part in ([parts] if isinstance(parts, Real | float) else parts)]
    except (TypeError, ValueError):
        return []
