"""From a photograph to SAMP-Net's answer: the steps that training, evaluation and scoring share."""

from collections.abc import Callable, Mapping

from torch import Tensor

from fastcrop.training.photos import Source, normalise, read_photo, square_pixels
from fastcrop.training.saliency import spectral_saliency
from fastcrop.training.sampnet.network import Assessment, SAMPNetConfig
from fastcrop.training.sampnet.pooling import pool_saliency


def read_inputs(source: Source, config: SAMPNetConfig) -> dict[str, Tensor]:
    """The "pixels" as bytes, and any "saliency", pooled to the sixteenth of it that the network reads."""
    photo = read_photo(source)  # whole, because saliency is defined on the original size
    inputs = {"pixels": square_pixels(photo, config.image_size)}
    if config.saliency:
        inputs["saliency"] = pool_saliency(spectral_saliency(photo))
    return inputs


def assess(model: Callable[..., Assessment], batch: Mapping[str, Tensor]) -> Assessment:
    """`batch` holds stacked results of `read_inputs`."""
    return model(normalise(batch["pixels"]), batch.get("saliency"))
