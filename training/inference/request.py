"""What a caller asks for, checked."""

import math
import re
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Self

from fastcrop.training.photos import MAX_PIXELS

Aspect = str | float | tuple[float, float]
Size = str | tuple[int, int]

MAX_TOP = 100
_MAX_SIDE = 65_500  # JPEG's


@dataclass(frozen=True)
class Request:
    top: int
    aspect: float | None  # width over height
    size: tuple[int, int] | None

    @classmethod
    def parse(cls, top: int, aspect: Aspect | None, size: Size | None) -> Self:
        if not isinstance(top, Integral) or not 1 <= top <= MAX_TOP:
            raise ValueError(f"top must be from 1 to {MAX_TOP}, got {top!r}")
        if size is None:
            return cls(top, None if aspect is None else _ratio(aspect), None)
        width, height = _pixels(size)
        if aspect is not None and not math.isclose(_ratio(aspect), width / height, rel_tol=0.01):
            raise ValueError(f"aspect {aspect!r} is not the shape of size {size!r}: give only one of them")
        return cls(top, width / height, (width, height))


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


def _numbers(value: Aspect | Size) -> list[float]:
    """Empty if `value` is not made of numbers."""
    parts = re.split("[:/xX\N{MULTIPLICATION SIGN}]", value) if isinstance(value, str) else value
    try:
        return [float(part) for part in ([parts] if isinstance(parts, Real | float) else parts)]
    except (TypeError, ValueError):
        return []
