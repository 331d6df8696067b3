"""A teacher, a face detector and students that need no download."""

import numpy as np
import torch
import torch.nn.functional as F

from fastcrop.training import create_model, save_model
from fastcrop.training.crops.teacher import encoders, faces
from fastcrop.training.crops.teacher.network import CHANNELS
from fastcrop.training.photos import normalise, square_pixels
from tests.golden import fill
from tests.training.samples import make_gaic

TINY_RANKER = {"image_size": 24, "backbone": {"width": 8, "depths": (1,), "drop_path_rate": 0.0}}
TINY_ANCHORED = {"image_size": 24, "backbone": {"width": 8, "depths": (1, 1), "drop_path_rate": 0.0}}
TEACHER = "teacher.safetensors"


def use_colour_encoders(monkeypatch):
    """In place of the pretrained encoders, random functions of each cell's colour."""

    def encode(photo):
        cells = normalise(square_pixels(photo, 4)[None])[0].permute(1, 2, 0)
        maps = {name: F.linear(cells, fill.noise(name, (count, 3))).sin() for name, count in CHANNELS.items()}
        others = {"attention": torch.full((4, 4), 1 / 16), "size": torch.tensor(photo.size)}
        return {name: tensor.half() for name, tensor in maps.items()} | others

    monkeypatch.setattr(encoders, "encode", encode)


def use_red_detector(monkeypatch):
    """In place of YuNet, whatever is pure red is a face."""

    def detect(self, photo):
        red = (torch.from_numpy(np.array(photo)).int() - torch.tensor([255, 0, 0])).abs().sum(2) < 60
        if not len(points := red.nonzero().flip(1)):
            return torch.zeros(0, 5)
        corners = torch.cat([points.amin(0), points.amax(0) + 1]) / torch.tensor(photo.size * 2)
        return F.pad(corners, (0, 1), value=0.9)[None]

    monkeypatch.setattr(faces.FaceDetector, "__init__", lambda self, weights: None)
    monkeypatch.setattr(faces.FaceDetector, "__call__", detect)


def make_gaic_and_teacher(root):
    make_gaic(root, train=5, val=1)
    save_model(create_model("teacher"), root / TEACHER)
