"""A picture of the ranked boxes, beside a map of where the model looks."""

from collections.abc import Sequence

from PIL import Image, ImageDraw, ImageFont

from fastcrop.training.inference.choosing import Crop
from fastcrop.training.inference.proposals import Heat
from fastcrop.training.photos.heat import heat_overlay
from fastcrop.training.photos.original import Original
from fastcrop.training.photos.panels import PANEL, panel_of, side_by_side

_COLOURS = ("#ffe119", "#42d4f4", "#f032e6", "#3cb44b", "#f58231", "#ffffff")
_LABEL_WIDTH, _LABEL_HEIGHT = 60, 18


def draw_preview(original: Original, crops: Sequence[Crop], heat: Heat) -> Image.Image:
    photo = panel_of(original.in_srgb(original.glance(PANEL)))
    boxes = _with_boxes(photo, crops, PANEL / max(original.header.size))
    return side_by_side({"Crops: rank and score": boxes, heat.label: heat_overlay(photo, heat.weights)})


def _with_boxes(photo: Image.Image, crops: Sequence[Crop], scale: float) -> Image.Image:
    """The photograph dimmed outside the best crop."""
    boxes = [[round(edge * scale) for edge in crop.box] for crop in crops]
    picture = photo.point(lambda level: level * 3 // 5)
    left, top, right, bottom = boxes[0]
    picture.paste(photo.crop((left, top, right, bottom)), (left, top))
    draw, font = ImageDraw.Draw(picture), ImageFont.load_default(14)
    ranks = [(rank, _COLOURS[rank % len(_COLOURS)]) for rank in reversed(range(len(crops)))]
    for rank, colour in ranks:
        draw.rectangle(boxes[rank], outline=colour, width=2 if rank else 4)
    taken: list[tuple[int, int]] = []
    for rank, colour in reversed(ranks):
        x, y = boxes[rank][0] + 6, boxes[rank][1] + 4
        while any(abs(x - left) < _LABEL_WIDTH and abs(y - top) < _LABEL_HEIGHT for left, top in taken):
            y += _LABEL_HEIGHT
        taken.append((x, y))
        text = f"{rank + 1}: {crops[rank].score:.2f}"
        draw.text((x, y), text, colour, font, stroke_width=2, stroke_fill="black")
    return picture
