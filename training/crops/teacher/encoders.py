"""The frozen, pretrained encoders that the teacher sees through."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from threading import Lock
from typing import Any

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from fastcrop.training.backbones.pretrained import imagenet_resnet_file, pretrained_resnet
from fastcrop.training.crops.teacher.network import CHANNELS
from fastcrop.training.data.cache import Arrays, Photos
from fastcrop.training.photos import normalise, read_photo, square_pixels
from fastcrop.training.runtime.extras import import_extra

CELLS = 16
_DINO = "facebook/dinov2-small"
_STAGE_DEVIATIONS = {"layer2": 0.3, "layer3": 0.25, "layer4": 2.0}  # so that each stage counts alike
_LOCK = Lock()


def encoded_photos(paths: Sequence[Path]) -> Photos:
    """Each encoder's map, (CELLS, CELLS, channels) in float16; DINOv2's "attention"; and the "size"."""
    return Photos(paths, lambda path: encode(read_photo(path)), {"for": "encoders", "channels": CHANNELS})


@torch.no_grad()
def encode(photo: Image.Image) -> Arrays:
    with _LOCK:  # the cache calls this on many threads, and each pass already uses every core
        dino, resnet = _encoders()
        output = dino(_input(photo, 14 * CELLS), output_attentions=True)
        x, stages = _input(photo, 16 * CELLS), []
        for name, layer in resnet.named_children():
            x = layer(x)
            if name in _STAGE_DEVIATIONS:
                stages.append(F.interpolate(x / _STAGE_DEVIATIONS[name], CELLS, mode="bilinear"))
    tokens, attention = output.last_hidden_state[0, 1:], output.attentions[-1][0, :, 0, 1:]
    resnet_map = torch.cat(stages, dim=1)[0].permute(1, 2, 0)
    maps = {"dinov2": tokens.unflatten(0, (CELLS, CELLS)).half(), "resnet": resnet_map.half()}
    return maps | {"attention": _subject(attention), "size": torch.tensor(photo.size)}


def _subject(attention: Tensor) -> Tensor:
    """Where the class token looks, as (CELLS, CELLS) shares. The cap tames a few stray, very bright cells."""
    cells = attention.mean(0)
    return F.normalize(cells.clamp(max=cells.topk(3).values[-1]), p=1, dim=0).view(CELLS, CELLS)


def _input(photo: Image.Image, size: int) -> Tensor:
    return normalise(square_pixels(photo, size)[None])


@cache
def _encoders() -> tuple[Any, Any]:
    transformers = import_extra("transformers", extra="teacher")
    try:
        dino = transformers.Dinov2Model.from_pretrained(
            _DINO, use_safetensors=True, attn_implementation="eager", use_kernels=False
        )
        return dino.eval(), pretrained_resnet(imagenet_resnet_file()).eval()
    except (OSError, ValueError) as error:  # which the cache would blame on every photograph in turn
        raise ImportError(f"the teacher's encoders come from Hugging Face: {error}") from error
