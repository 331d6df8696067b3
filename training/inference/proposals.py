"""Running a cropping model on photographs."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from fastcrop.training.aescrop.anchored import AnchoredAesCrop
from fastcrop.training.aescrop.network import AesCrop
from fastcrop.training.crops.model import CroppingModel
from fastcrop.training.inference.choosing import Crop, choose_crops
from fastcrop.training.inference.request import Request
from fastcrop.training.photos import normalise, square_pixels
from fastcrop.training.ranker.network import Ranker
from fastcrop.training.saliency import spectral_saliency
from fastcrop.training.weights import load_as

PACKAGED = Path(__file__).parents[1] / "aescrop" / "packaged.safetensors"
_SALIENCY_SIDE = 384  # becomes the 64 pixels that Hou and Zhang work at
_SALIENCY_CELLS = 32


class Inputs(NamedTuple):
    size: tuple[int, int]  # the whole upright photograph's width and height
    pixels: Tensor
    saliency: Tensor | None


class Heat(NamedTuple):
    """What matters in a photograph."""

    label: str
    weights: Tensor  # (rows, columns)


def load_cropping_model(weights: str | Path | None) -> AesCrop | AnchoredAesCrop | Ranker:
    kinds = [AesCrop, AnchoredAesCrop, Ranker]
    return load_as(PACKAGED if weights is None else weights, kinds, "an AesCrop or a ranker")


def needs_whole_photo(model: CroppingModel) -> bool:
    """A model that reads saliency was trained on maps of photographs at their full size."""
    return model.config.saliency_cells is not None


def prepare(model: CroppingModel, photo: Image.Image, size: tuple[int, int]) -> Inputs:
    """`photo` is upright, in RGB, and may be a reduced copy of a photograph of that `size`."""
    saliency = spectral_saliency(photo) if needs_whole_photo(model) else None
    return Inputs(size, square_pixels(photo, model.config.image_size), saliency)


@torch.inference_mode()
def crop_batch(
    model: CroppingModel, batch: Sequence[Inputs], requests: Sequence[Request]
) -> list[tuple[list[list[Crop]], Heat]]:
    """For each photograph, its crops for each request, and the map that placed them."""
    device = next(model.parameters()).device
    given = [inputs.saliency for inputs in batch if inputs.saliency is not None]
    corners, scores, importance = model.propose(
        normalise(torch.stack([inputs.pixels for inputs in batch]).to(device)),
        torch.tensor([inputs.size for inputs in batch], device=device),
        torch.stack(given).to(device) if given else None,
    )
    maps = torch.stack([_salient_places(inputs) for inputs in batch]) if importance is None else importance
    if not all(tensor.isfinite().all() for tensor in (corners, scores, maps)):
        raise ValueError("the model's boxes or scores are not finite: its weights are damaged")
    return [
        (
            [choose_crops(boxes, merits, weights, inputs.size, request) for request in requests],
            Heat(model.importance_label, weights),
        )
        for inputs, boxes, merits, weights in zip(batch, corners.cpu(), scores.cpu(), maps.cpu(), strict=True)
    ]


def _salient_places(inputs: Inputs) -> Tensor:
    """Stands in for the map of a model that has none.

    It is squared, so that a subject outweighs a busy background, and leans to the top, where heads are.
    """
    photo = Image.fromarray(inputs.pixels.numpy()).resize((_SALIENCY_SIDE, _SALIENCY_SIDE))
    saliency = F.adaptive_avg_pool2d(spectral_saliency(photo).square(), _SALIENCY_CELLS)[0]
    return saliency * torch.linspace(1.6, 0.4, _SALIENCY_CELLS)[:, None]
