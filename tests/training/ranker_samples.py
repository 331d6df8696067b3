"""A teacher and a ranker that need no download."""

import torch
import torch.nn.functional as F

from fastcrop.training import create_model, save_model
from fastcrop.training.photos import normalise, square_pixels
from fastcrop.training.ranker import encoders
from fastcrop.training.ranker.teacher import CHANNELS
from tests.golden import fill
from tests.training.samples import make_gaic

TINY_RANKER = {"image_size": 24, "backbone": {"width": 8, "depths": (1,), "drop_path_rate": 0.0}}
TEACHER = "teacher.safetensors"


def use_colour_encoders(monkeypatch):
    """In place of the pretrained encoders, random functions of each cell's colour."""

    def encode(photo):
        cells = normalise(square_pixels(photo, 4)[None])[0].permute(1, 2, 0)
        maps = {name: F.linear(cells, fill.noise(name, (count, 3))).sin() for name, count in CHANNELS.items()}
        return {name: tensor.half() for name, tensor in maps.items()} | {"size": torch.tensor(photo.size)}

    monkeypatch.setattr(encoders, "encode", encode)


def make_lessons(root):
    make_gaic(root, train=5, val=1)
    save_model(create_model("teacher"), root / TEACHER)
