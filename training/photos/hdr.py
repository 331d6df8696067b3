"""HDR pictures as an ordinary screen shows them. The curves are ITU-R BT.2100's."""

import numpy as np

from fastcrop.training.photos.libvips import from_array, to_array
from fastcrop.training.photos.pixels import Pixels
from fastcrop.training.photos.profiles import SRGB, Hdr, to_xyz

_WHITE_NITS = 203  # a sheet of paper, by BT.2408
_HLG_PEAK_NITS, _HLG_GAMMA = 1000, 1.2
_PEAK_PERCENTILE, _PEAK_STRIDE = 99.5, 4


def tone_map(pixels: Pixels, hdr: Hdr) -> Pixels:
    """To sRGB at the same depth. Paper white stays white, unless brighter things need room above it."""
    most = np.iinfo(pixels.samples.dtype).max
    signal = np.linspace(0, 1, most + 1)
    table = (_pq_nits(signal) if hdr.curve == "PQ" else _hlg_scene(signal)).astype(np.float32)
    stored = from_array(pixels.samples)
    colours = stored[0:3] if pixels.mode.startswith("RGB") else stored[0].bandjoin([stored[0]] * 2)
    light = colours.maplut(from_array(table[None, :, None]))
    matrix = to_xyz(hdr.primaries)
    if hdr.curve == "HLG":
        light *= _HLG_PEAK_NITS * light.recomb([matrix[1].tolist()]) ** (_HLG_GAMMA - 1)
    light = light.recomb((np.linalg.solve(to_xyz(SRGB), matrix) / _WHITE_NITS).tolist())

    brightest = light[0].maxpair(light[1]).maxpair(light[2])
    sample = brightest.subsample(*(min(_PEAK_STRIDE, side) for side in pixels.size))
    peak = float(np.percentile(to_array(sample), _PEAK_PERCENTILE))
    if peak > 1:  # Reinhard's curve above a knee, reaching 1 at the peak
        knee = (1 + 1 / peak) / 2
        excess, limit = (brightest - knee) / (1 - knee), (peak - knee) / (1 - knee)
        shown = knee + (1 - knee) * excess * (1 + excess / limit**2) / (1 + excess)
        light *= (brightest > knee).ifthenelse(shown / brightest, 1)
    mapped = light.scRGB2sRGB(depth=8 * pixels.samples.itemsize)
    if pixels.has_alpha:
        return Pixels(to_array(mapped.bandjoin(stored[stored.bands - 1])), "RGBA")
    return Pixels(to_array(mapped), "RGB")


def _pq_nits(signal: np.ndarray) -> np.ndarray:
    power = signal ** (32 / 2523)
    return 10_000 * ((power - 107 / 128).clip(min=0) / (2413 / 128 - 2392 / 128 * power)) ** (8192 / 1305)


def _hlg_scene(signal: np.ndarray) -> np.ndarray:
    a, b, c = 0.17883277, 0.28466892, 0.55991073
    return np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - c) / a) + b) / 12)
