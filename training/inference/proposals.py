"""Everything that cropping asks of a model."""

from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from fastcrop.training.aescrop.network import AesCrop
from fastcrop.training.photos import Source, normalise, read_photo, read_reduced, square_pixels
from fastcrop.training.ranker.network import Ranker
from fastcrop.training.saliency import spectral_saliency
from fastcrop.training.weights import load_as

STARTER = Path(__file__).parents[1] / "ranker" / "starter.safetensors"
_PRIOR_GRID = (32, 32)
_SALIENCY_SIDE = 384  # becomes the 64 pixels that Hou and Zhang work at


class Inputs(NamedTuple):
    size: tuple[int, int]  # the whole upright photograph's width and height
    pixels: Tensor
    saliency: Tensor | None


class Heat(NamedTuple):
    """What matters in a photograph."""

    label: str
    weights: Tensor  # (rows, columns)


class Proposals(NamedTuple):
    """One photograph's, on the CPU."""

    corners: Tensor  # (boxes, 4), as fractions, best first
    scores: Tensor
    heat: Heat | None


def load_cropping_model(weights: str | Path | None) -> AesCrop | Ranker:
    return load_as(STARTER if weights is None else weights, [AesCrop, Ranker], "an AesCrop or a ranker")


def read_inputs(model: AesCrop | Ranker, source: Source, *, with_heat: bool) -> Inputs:
    """`with_heat` adds a cheap saliency map for a model that cannot say what matters."""
    side, prior = model.config.image_size, model.config.prior if isinstance(model, AesCrop) else None
    if prior == "saliency":  # it was trained on maps of whole photographs
        photo = read_photo(source)
        return Inputs(photo.size, square_pixels(photo, side), spectral_saliency(photo))
    photo, size = read_reduced(source, side)
    wanted = with_heat and prior == "none"
    saliency = spectral_saliency(photo.resize((_SALIENCY_SIDE, _SALIENCY_SIDE))) if wanted else None
    return Inputs(size, square_pixels(photo, side), saliency)


@torch.inference_mode()
def propose(model: AesCrop | Ranker, batch: list[Inputs], *, with_heat: bool) -> list[Proposals]:
    device = next(model.parameters()).device
    images = normalise(torch.stack([inputs.pixels for inputs in batch]).to(device))
    if isinstance(model, Ranker):
        corners, scores, maps = model(images, torch.tensor([inputs.size for inputs in batch], device=device))
        label = "What the model would keep"
    else:
        given = [inputs.saliency for inputs in batch if inputs.saliency is not None]
        prior, saliency = model.config.prior, torch.stack(given).to(device) if given else None
        corners, scores = model(images, saliency if prior == "saliency" else None).ranked()
        label = "No prior: saliency" if prior == "none" else f"Attention prior: {prior}"
        if saliency is not None:
            maps = _placing_weights(saliency[:, 0])
        else:
            maps = model.attention_prior(images, None, _PRIOR_GRID) if with_heat else None
    if not (corners.isfinite().all() and scores.isfinite().all()):
        raise ValueError("the model's boxes or scores are not finite: its weights are damaged")
    heats = [None] * len(batch) if maps is None else [Heat(label, weights) for weights in maps.cpu()]
    return list(map(Proposals, corners.cpu(), scores.cpu(), heats))


def _placing_weights(saliency: Tensor) -> Tensor:
    """Squared, so that a subject outweighs a busy background, and leaning to the top, where heads are."""
    return saliency.square() * torch.linspace(1.6, 0.4, saliency.shape[1], device=saliency.device)[:, None]
