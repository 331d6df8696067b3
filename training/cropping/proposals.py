"""Everything that cropping asks of a model."""

from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from fastcrop.training.aescrop.network import AesCrop
from fastcrop.training.models import load_model
from fastcrop.training.photos import Source, normalise, read_photo, read_reduced, square_pixels
from fastcrop.training.saliency import spectral_saliency

STARTER = Path(__file__).parents[1] / "aescrop" / "starter.safetensors"
_PRIOR_GRID = (32, 32)
_SALIENCY_SIDE = 384  # becomes the 64 pixels that Hou and Zhang work at


class Inputs(NamedTuple):
    size: tuple[int, int]  # the whole upright photograph's width and height
    pixels: Tensor
    saliency: Tensor | None


class Proposals(NamedTuple):
    """One photograph's, on the CPU."""

    corners: Tensor  # (boxes, 4), as fractions, best first
    scores: Tensor
    prior: Tensor | None  # (rows, columns)


def load_cropping_model(weights: str | Path | None) -> AesCrop:
    model = load_model(STARTER if weights is None else weights)
    if not isinstance(model, AesCrop):
        raise ValueError(f"{weights} holds a {model.architecture} model, and cropping needs an aescrop one")
    return model


def read_inputs(model: AesCrop, source: Source, *, with_saliency: bool) -> Inputs:
    """`with_saliency` adds a cheap map where the model has no prior to say what matters."""
    side = model.config.image_size
    if model.config.prior == "saliency":  # it was trained on maps of whole photographs
        photo = read_photo(source)
        return Inputs(photo.size, square_pixels(photo, side), spectral_saliency(photo))
    photo, size = read_reduced(source, side)
    wanted = with_saliency and model.config.prior == "none"
    saliency = spectral_saliency(photo.resize((_SALIENCY_SIDE, _SALIENCY_SIDE))) if wanted else None
    return Inputs(size, square_pixels(photo, side), saliency)


@torch.inference_mode()
def propose(model: AesCrop, batch: list[Inputs], *, with_prior: bool) -> list[Proposals]:
    device = next(model.parameters()).device
    images = normalise(torch.stack([inputs.pixels for inputs in batch]).to(device))
    maps = [inputs.saliency for inputs in batch if inputs.saliency is not None]
    saliency = torch.stack(maps).to(device) if model.config.prior == "saliency" else None
    corners, scores = (tensor.cpu() for tensor in model(images, saliency).ranked())
    if not (corners.isfinite().all() and scores.isfinite().all()):
        raise ValueError("the model's boxes or scores are not finite: its weights are damaged")
    priors = model.attention_prior(images, saliency, _PRIOR_GRID) if with_prior else None
    return [
        Proposals(corners[index], scores[index], None if priors is None else priors[index].cpu())
        for index in range(len(batch))
    ]
