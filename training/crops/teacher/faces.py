"""Faces, as YuNet (Wu et al., 2023) finds them. They label training data; no cropper runs the detector."""

from collections.abc import Sequence
from pathlib import Path
from threading import Lock

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageOps
from torch import Tensor

from fastcrop.training.data.cache import Arrays, Photos, file_fingerprint
from fastcrop.training.photos import read_photo
from fastcrop.training.runtime.extras import import_extra

CONFIDENT = 0.8
_DOUBTFUL = 0.6
_SIDE = 640
_MOST_FACES = 32


class FaceDetector:
    def __init__(self, weights: Path) -> None:
        cv2 = import_extra("cv2", extra="teacher")
        try:
            self._yunet = cv2.FaceDetectorYN.create(str(weights), "", (_SIDE, _SIDE), _DOUBTFUL)
        except cv2.error as error:
            raise ValueError(f"{weights} cannot be read as YuNet's ONNX file") from error
        self._lock = Lock()

    def __call__(self, photo: Image.Image) -> Tensor:
        """(faces, 5), the surest first: corners as fractions, then the confidence."""
        if max(photo.size) > _SIDE:
            photo = ImageOps.contain(photo, (_SIDE, _SIDE))
        with self._lock:
            self._yunet.setInputSize(photo.size)
            _, found = self._yunet.detect(np.asarray(photo)[..., ::-1].copy())
        rows = torch.zeros(0, 5) if found is None else torch.from_numpy(found)
        corners = torch.cat([rows[:, :2], rows[:, :2] + rows[:, 2:4]], 1) / torch.tensor(photo.size * 2)
        return torch.cat([corners, rows[:, -1:]], 1)


def face_photos(paths: Sequence[Path], weights: Path) -> Photos:
    """Each photograph's "faces" from `FaceDetector`, padded with zeros."""
    detect = FaceDetector(weights)

    def prepare(path: Path) -> Arrays:
        faces = detect(read_photo(path))
        return {"faces": F.pad(faces, (0, 0, 0, _MOST_FACES - len(faces)))}

    return Photos(paths, prepare, {"for": "faces", "detector": file_fingerprint(weights)})


def certainty(faces: Tensor) -> Tensor:
    """From 0 for a doubtful face or padding, to 1 for a confident one."""
    return ((faces[..., 4] - _DOUBTFUL) / (CONFIDENT - _DOUBTFUL)).clamp(0, 1)
