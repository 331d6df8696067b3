"""Spectral-residual saliency (Hou and Zhang, 2007), with the steps and constants that SAMP-Net uses."""

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from fastcrop.training.extras import import_extra

SIZE = 224
_SHRINK = 6


def spectral_saliency(photo: Image.Image) -> Tensor:
    """A (1, 224, 224) map in [0, 1] for an RGB photograph at its original size; zeros for a blank one."""
    cv2 = import_extra("cv2")
    grey = cv2.cvtColor(np.asarray(photo), cv2.COLOR_RGB2GRAY)
    shrunk = [max(side // _SHRINK, 1) for side in photo.size]
    # The spectrum's faint terms are sensitive to this resize, down to how it rounds to 8 bits.
    grey = cv2.resize(grey, shrunk, interpolation=cv2.INTER_AREA)
    if grey.min() == grey.max():  # its spectrum is rounding noise, which the residual would amplify
        return torch.zeros(1, SIZE, SIZE)

    spectrum = np.fft.fft2(grey.astype(np.float64))
    log_amplitude = np.log(np.abs(spectrum) + 1e-6)
    residual = log_amplitude - cv2.blur(log_amplitude, (3, 3))
    energy = np.abs(np.fft.ifft2(np.exp(residual + 1j * np.angle(spectrum)))) ** 2
    energy = cv2.resize(cv2.GaussianBlur(energy, (9, 9), 2.5), (SIZE, SIZE))
    if (ceiling := np.quantile(energy, 0.95)) > 0:
        energy = (np.minimum(energy, ceiling) - energy.min()) / ceiling
    return torch.from_numpy(energy).float()[None]
