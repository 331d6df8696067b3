"""Decoding a photograph the way that a viewer shows it."""

from io import BytesIO
from pathlib import Path

from PIL import ExifTags, Image, ImageChops

from fastcrop.training.photos.colour import to_srgb
from fastcrop.training.photos.formats import Source, decode, identify, open_photo

_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_END_MARKER = b"\xff\xd9"
_JPEG_BLOCK = 16


def read_photo(path: Source, *, allow_missing_end: bool = False) -> Image.Image:
    """The upright photograph in 8-bit sRGB, over white where it is transparent.

    `allow_missing_end` accepts a JPEG that has its picture but not its end marker.
    """
    with open_photo(path) as stored:
        try:
            decode(stored)
        except OSError:
            if not allow_missing_end or stored.format != "JPEG" or isinstance(path, Image.Image):
                raise
            stored = _with_end_marker(Path(path).read_bytes())
        return to_srgb(upright(stored))


def read_reduced(source: Source, size: int) -> tuple[Image.Image, tuple[int, int]]:
    """`read_photo` for a picture that will be shrunk to `size`, and the full upright width and height.

    A large JPEG is decoded at down to an eighth of its size, keeping both sides at least twice `size`.
    """
    with open_photo(source) as stored:
        width, height = stored.size
        # A draft would shrink the caller's own image.
        draft = None if stored is source else stored.draft(None, (2 * size, 2 * size))
        if draft is None:
            photo = to_srgb(upright(decode(stored)))
            return photo, photo.size
        turn, extent = _turn(stored), draft[1]
        # The last row and column may be partly padding, which would shift each orientation differently.
        reduced = stored.resize(stored.size, Image.Resampling.BICUBIC, extent)
        sideways = turn in (_TURNS[5], _TURNS[6], _TURNS[7], _TURNS[8])
        photo = to_srgb(reduced if turn is None else reduced.transpose(turn))
        return photo, (height, width) if sideways else (width, height)


def upright(decoded: Image.Image) -> Image.Image:
    """Unlike `ImageOps.exif_transpose`, this does not write the EXIF again, which odd tags make fail."""
    turn = _turn(decoded)
    return decoded if turn is None else decoded.transpose(turn)


def _turn(image: Image.Image) -> Image.Transpose | None:
    try:
        return _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except SyntaxError:  # viewers show a picture whose EXIF is damaged
        return None


def _with_end_marker(contents: bytes) -> Image.Image:
    """The decoder invents whatever is missing, so see whether filler before the marker shows."""
    plain, padded = (decode(identify(BytesIO(contents + fill + _END_MARKER))) for fill in (b"", b"Z" * 256))
    invented = ImageChops.difference(plain, padded).getbbox()
    if invented and invented[1] < plain.height - _JPEG_BLOCK:
        raise ValueError("the end of its picture is missing")
    return plain
