"""A picture of a score's dominant pattern, over the photograph and over its saliency."""

from collections.abc import Mapping

from PIL import Image, ImageDraw

from fastcrop.training.photos.heat import heat_overlay
from fastcrop.training.photos.panels import panel_of, side_by_side
from fastcrop.training.saliency import spectral_saliency

Line = tuple[float, float, float, float]  # two ends, as fractions of the width and the height


def _rules(*places: float, start: float = 0, end: float = 1) -> list[Line]:
    return [line for at in places for line in ((start, at, end, at), (at, start, at, end))]


# The partitions as the paper draws them. The network's, on its 7x7 map, are coarser.
_FALLING, _RISING = (0, 0, 1, 1), (0, 1, 1, 0)
LINES: dict[str, list[Line]] = {
    "top_bottom": [(0, 0.5, 1, 0.5)],
    "left_right": [(0.5, 0, 0.5, 1)],
    "diagonal": [_FALLING],
    "other_diagonal": [_RISING],
    "centre": _rules(0.25, 0.75, start=0.25, end=0.75),
    "quarters": _rules(0.5),
    "cross": [_FALLING, _RISING],
    "thirds": _rules(1 / 3, 2 / 3),
    "whole": _rules(0, 1),
}


def draw_preview(
    photo: Image.Image, score: float, pattern: str | None, weights: Mapping[str, float]
) -> Image.Image:
    small = panel_of(photo)
    caption = f"Score {score:.2f} of 5" + (f"; {pattern} {weights[pattern]:.0%}" if pattern else "")
    panels = {caption: small, "Saliency": heat_overlay(small, spectral_saliency(photo)[0])}
    for panel in panels.values():
        for colour, width in ("black", 5), ("white", 3):  # outlined, to show on any photograph
            for line in LINES[pattern] if pattern else ():
                ends = [at * (side - 1) for at, side in zip(line, panel.size * 2, strict=True)]
                ImageDraw.Draw(panel).line(ends, colour, width)
    return side_by_side(panels)
