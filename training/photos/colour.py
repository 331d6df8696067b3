"""Any mode, depth and colour profile to 8-bit sRGB."""

from functools import lru_cache
from io import BytesIO

import numpy as np
from PIL import Image, ImageCms

_GREYS = ("1", "L", "LA", "La")


def to_srgb(image: Image.Image, profile: bytes | None, *, keep_alpha: bool = False) -> Image.Image:
    """An RGB image with no metadata, over white where `image` is transparent. `image` is left as it was."""
    if image.mode.startswith(("I", "F")):
        image = eight_bit(image)
    alpha = None
    if image.has_transparency_data:
        image = image.convert("LA" if image.mode in _GREYS else "RGBA")
        alpha = image.getchannel("A")
    mode = "L" if image.mode in _GREYS else "CMYK" if image.mode == "CMYK" else "RGB"
    if profile and image.mode != "LAB" and (transform := _transform(profile, mode)):
        photo = transform.apply(image if image.mode == mode else image.convert(mode))
    else:
        photo = image.convert("RGB")
    if alpha is not None and keep_alpha:
        photo.putalpha(alpha)
    elif alpha is not None:
        photo = over_white(photo, alpha)
    photo.info = {}
    return photo


def over_white(colours: Image.Image, alpha: Image.Image) -> Image.Image:
    return Image.composite(colours, Image.new(colours.mode, colours.size, "white"), alpha)


def eight_bit(deep: Image.Image) -> Image.Image:
    """Pillow's own conversion clips these to white."""
    values = np.asarray(deep)
    if deep.mode == "F":  # white is 1, unless something is brighter
        values = np.nan_to_num(values, posinf=0).clip(min=0)
        levels = np.rint(values * (255 / max(values.max(), 1)))
    elif deep.mode == "I":  # 32 bits that hold 8, 16 or all of them
        levels = values.clip(min=0) >> (0 if values.max() < 2**8 else 8 if values.max() < 2**16 else 23)
    else:
        levels = values >> 8
    grey = Image.fromarray(levels.astype(np.uint8))
    if "transparency" in deep.info:
        grey.putalpha(Image.fromarray(values != deep.info["transparency"]))
    return grey


@lru_cache(maxsize=16)
def _transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None for a profile that is sRGB already, or that viewers ignore: damaged, or for other channels."""
    try:
        transform = ImageCms.buildTransform(BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")
    except ImageCms.PyCMSError:
        return None
    probe = Image.frombytes(mode, (256, 1), np.random.default_rng(0).bytes(256 * len(mode)))
    change = np.asarray(transform.apply(probe), dtype=int) - np.asarray(probe.convert("RGB"))
    return transform if np.abs(change).max() > 2 else None
