"""Spectral-residual saliency (Hou and Zhang, 2007), with the steps and constants that SAMP-Net uses.

Its authors call OpenCV. The spectrum's faint terms are sensitive to single grey levels, so the first
two steps repeat OpenCV's arithmetic, down to the order of its float32 sums.
"""

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

SIZE = 224
_SHRINK = 6
_GREY = (9798 / 2**15, 19235 / 2**15, 3735 / 2**15, 0)
_GAUSSIAN = np.exp(-0.5 * (np.arange(-4, 5) / 2.5) ** 2)


def spectral_saliency(photo: Image.Image) -> Tensor:
    """A (1, 224, 224) map in [0, 1] for an RGB photograph at its original size; zeros for a blank one."""
    grey = shrunken_grey(photo)
    if grey.min() == grey.max():  # its spectrum is rounding noise, which the residual would amplify
        return torch.zeros(1, SIZE, SIZE)

    spectrum = np.fft.fft2(grey.astype(np.float64))
    log_amplitude = np.log(np.abs(spectrum) + 1e-6)
    residual = log_amplitude - _blur(log_amplitude, np.ones(3))
    energy = np.abs(np.fft.ifft2(np.exp(residual + 1j * np.angle(spectrum)))) ** 2
    blurred = torch.from_numpy(_blur(energy, _GAUSSIAN))
    energy = F.interpolate(blurred[None, None], (SIZE, SIZE), mode="bilinear")[0].numpy()
    if (ceiling := np.quantile(energy, 0.95)) > 0:
        energy = (np.minimum(energy, ceiling) - energy.min()) / ceiling
    return torch.from_numpy(energy).float()


def shrunken_grey(photo: Image.Image) -> np.ndarray:
    """Whole grey levels at a sixth of the size, as OpenCV's `cvtColor` and `INTER_AREA` give them."""
    grey = photo.convert("L", _GREY)
    columns, rows = (max(side // _SHRINK, 1) for side in photo.size)
    if photo.width % columns == 0 and photo.height % rows == 0:
        sums = np.asarray(grey).reshape(rows, -1, photo.width).sum(1, dtype=np.float32)
        sums = sums.reshape(rows, columns, -1).sum(2)
        area = photo.width // columns * (photo.height // rows)
        return np.rint(sums * np.float32(1 / area))
    narrowed = _area_means(np.asarray(grey.transpose(Image.Transpose.TRANSPOSE)), columns)
    return np.rint(_area_means(np.ascontiguousarray(narrowed.T), rows))


def _area_means(values: np.ndarray, cells: int) -> np.ndarray:
    """Shrink the first axis to `cells`, weighting a partly covered row by its overlap."""
    scale = 1 / (cells / len(values))
    start = np.arange(cells) * scale
    end = np.minimum(start + scale, len(values))
    means = np.zeros((cells, values.shape[1]), np.float32)
    for step in range(int(scale) + 2):
        row = start.astype(int) + step
        overlap = np.minimum(row + 1, end) - np.maximum(row, start)
        weight = np.where(overlap > 1e-3, overlap / (end - start), 0).astype(np.float32)
        if weight.any():
            means += values.take(row, axis=0, mode="clip") * weight[:, None]
    return means


def _blur(values: np.ndarray, kernel: np.ndarray) -> np.ndarray:
    """Along both axes, mirroring the border without repeating its edge."""
    rows, columns = values.shape
    padded, taps = np.pad(values, len(kernel) // 2, "reflect"), list(enumerate(kernel / kernel.sum()))
    across = np.asarray(sum(weight * padded[:, shift : shift + columns] for shift, weight in taps))
    return np.asarray(sum(weight * across[shift : shift + rows] for shift, weight in taps))
