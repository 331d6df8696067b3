"""Captioned pictures of a photograph, side by side."""

from collections.abc import Mapping

from PIL import Image, ImageDraw, ImageFont

PANEL = 640
_NARROWEST, _CAPTION, _GAP = 320, 28, 8


def panel_of(photo: Image.Image) -> Image.Image:
    scale = PANEL / max(photo.size)
    return photo.resize((max(round(photo.width * scale), 1), max(round(photo.height * scale), 1)))


def side_by_side(panels: Mapping[str, Image.Image]) -> Image.Image:
    """Panels of one size, each under its caption."""
    width, height = next(iter(panels.values())).size
    step = max(width, _NARROWEST) + _GAP
    sheet = Image.new("RGB", (len(panels) * step - _GAP, height + _CAPTION), "#202020")
    for index, (caption, panel) in enumerate(panels.items()):
        sheet.paste(panel, (index * step, _CAPTION))
        ImageDraw.Draw(sheet).text((index * step + 4, 4), caption, "white", ImageFont.load_default(16))
    return sheet
