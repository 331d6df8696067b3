"""The colour space that a file declares, by whatever means, as an ICC profile."""

import struct
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from PIL import Image
from PIL.ExifTags import IFD, Base, Interop

from fastcrop.training.photos.formats import read_exif

Primaries = tuple[float, ...]  # x and y of white, red, green and blue
Curve = tuple[float, ...]  # a gamma, or the five parameters of ICC's curve with a linear foot

_D65 = (0.3127, 0.329)
SRGB = (*_D65, 0.64, 0.33, 0.3, 0.6, 0.15, 0.06)
_ADOBE_RGB, _ADOBE_CURVE = (*_D65, 0.64, 0.33, 0.21, 0.71, 0.15, 0.06), (563 / 256,)
_SRGB_CURVE = (2.4, 1 / 1.055, 0.055 / 1.055, 1 / 12.92, 0.04045)

# By the code points of ITU-T H.273 (CICP), which HEIC, AVIF and PNG use. Viewers take the rest for sRGB's.
_PRIMARIES = {
    5: (*_D65, 0.64, 0.33, 0.29, 0.6, 0.15, 0.06),
    6: (*_D65, 0.63, 0.34, 0.31, 0.595, 0.155, 0.07),
    9: (*_D65, 0.708, 0.292, 0.17, 0.797, 0.131, 0.046),
    11: (0.314, 0.351, 0.68, 0.32, 0.265, 0.69, 0.15, 0.06),
    12: (*_D65, 0.68, 0.32, 0.265, 0.69, 0.15, 0.06),
}
_CURVES = {4: (2.2,), 5: (2.8,), 8: (1.0,)}
_HDR_CURVES = {16: "PQ", 18: "HLG"}

_D50 = np.array([0.9642, 1, 0.8249])
_BRADFORD = np.array([[0.8951, 0.2664, -0.1614], [-0.7502, 1.7135, 0.0367], [0.0389, -0.0685, 1.0296]])
_GREY_MODES = ("1", "L", "I", "F")  # by their first letter, but for LAB


class Hdr(NamedTuple):
    curve: str  # "PQ" or "HLG"
    primaries: Primaries


def declared_hdr(stored: Image.Image) -> Hdr | None:
    primaries, curve = _code_points(stored)
    return Hdr(_HDR_CURVES[curve], _PRIMARIES.get(primaries, SRGB)) if curve in _HDR_CURVES else None


def declared_profile(stored: Image.Image) -> bytes | None:
    """For the decoded pixels. None stands for sRGB, which HDR is mapped to."""
    if declared_hdr(stored):
        return None
    grey = stored.mode[0] in _GREY_MODES and stored.mode != "LAB"
    space = {"CMYK": b"CMYK", "LAB": b"Lab "}.get(stored.mode, b"GRAY" if grey else b"RGB ")
    embedded = stored.info.get("icc_profile")
    if isinstance(embedded, bytes) and embedded[16:20] == space:
        return embedded
    if space in (b"GRAY", b"RGB "):
        # Viewers ignore a declaration that makes no sense.
        with suppress(ArithmeticError, LookupError, SyntaxError, TypeError, ValueError, struct.error):
            primaries, curve = _declared_space(stored)
            like_srgb = curve == _SRGB_CURVE or abs(curve[0] - 2.2) < 0.01
            if not like_srgb or not (grey or np.allclose(primaries, SRGB, atol=1e-3)):
                return _build_profile(primaries, curve, grey)
    return None


def to_xyz(primaries: Primaries) -> np.ndarray:
    """The matrix from linear RGB to XYZ under D50."""
    colours = _tristimulus(primaries)
    white, corners = colours[:, 0], colours[:, 1:]
    return _adaptation(white) @ (corners * np.linalg.solve(corners, white))


def _code_points(stored: Image.Image) -> tuple[int, int]:
    if isinstance(nclx := stored.info.get("nclx_profile"), dict):
        return nclx["color_primaries"], nclx["transfer_characteristics"]
    return points if isinstance(points := stored.info.get("cicp"), tuple) else (0, 0)


def _declared_space(stored: Image.Image) -> tuple[Primaries, Curve]:
    info = stored.info
    primaries, curve = _code_points(stored)
    if primaries in _PRIMARIES or curve in _CURVES:
        return _PRIMARIES.get(primaries, SRGB), _CURVES.get(curve, _SRGB_CURVE)
    if "srgb" not in info and ("gamma" in info or "chromaticity" in info):  # a PNG's gAMA and cHRM
        return tuple(info.get("chromaticity", SRGB)), (1 / info["gamma"],) if "gamma" in info else _SRGB_CURVE
    exif = read_exif(stored)
    camera = exif.get_ifd(IFD.Exif)
    if camera.get(Base.ColorSpace, 1) != 1:  # 1 is sRGB
        index = exif.get_ifd(IFD.Interop).get(Interop.InteropIndex) if IFD.Interop in camera else None
        if index == "R03" or camera[Base.ColorSpace] == 2:
            return _ADOBE_RGB, _ADOBE_CURVE
    if camera.get(Base.ColorSpace) != 1 and Base.PrimaryChromaticities in exif:
        declared = tuple(map(float, (*exif.get(Base.WhitePoint, _D65), *exif[Base.PrimaryChromaticities])))
        return declared, (float(camera[Base.Gamma]),) if Base.Gamma in camera else _SRGB_CURVE
    return SRGB, _SRGB_CURVE


def _tristimulus(primaries: Primaries) -> np.ndarray:
    return np.array([[x / y, 1, (1 - x - y) / y] for x, y in np.reshape(primaries, (4, 2)).tolist()]).T


def _adaptation(white: np.ndarray) -> np.ndarray:
    return np.linalg.solve(_BRADFORD, np.diag(_BRADFORD @ _D50 / (_BRADFORD @ white)) @ _BRADFORD)


@lru_cache(maxsize=16)
def _build_profile(primaries: Primaries, curve: Curve, grey: bool) -> bytes:
    """An ICC 4 display profile. Neither Pillow nor libvips can make one from primaries."""

    def fixed(numbers: Curve | np.ndarray) -> bytes:
        return b"".join(struct.pack(">i", round(65536 * number)) for number in np.ravel(numbers).tolist())

    def text(words: str) -> bytes:
        return struct.pack(">4s4xII4sII", b"mluc", 1, 12, b"enUS", 2 * len(words), 28) + words.encode(
            "utf-16be"
        )

    known: dict[Primaries, str] = {
        _ADOBE_RGB: "Compatible with Adobe RGB",
        _PRIMARIES[12]: "Display P3",
        _PRIMARIES[9]: "Rec. 2020",
    }
    tone = struct.pack(">4s4xH2x", b"para", 0 if len(curve) == 1 else 3) + fixed(curve)
    tags = {
        b"desc": text(known.get(primaries, "As the original declared")),
        b"cprt": text("No copyright"),
        b"wtpt": b"XYZ \0\0\0\0" + fixed(_D50),
        b"chad": b"sf32\0\0\0\0" + fixed(_adaptation(_tristimulus(primaries)[:, 0])),
    }
    if grey:
        tags[b"kTRC"] = tone
    else:
        for letter, colour in zip((b"r", b"g", b"b"), to_xyz(primaries).T, strict=True):
            tags |= {letter + b"XYZ": b"XYZ \0\0\0\0" + fixed(colour), letter + b"TRC": tone}
    table, data, start = struct.pack(">I", len(tags)), b"", 132 + 12 * len(tags)
    for name, value in tags.items():
        table += struct.pack(">4sII", name, start + len(data), len(value))
        data += value + bytes(-len(value) % 4)
    kind = b"mntr" + (b"GRAY" if grey else b"RGB ") + b"XYZ "
    header = struct.pack(">I4xI12s3H6x4s28x", start + len(data), 0x04300000, kind, 2000, 1, 1, b"acsp")
    return (header + fixed(_D50)).ljust(128, b"\0") + table + data
