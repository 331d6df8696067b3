"""How often crops cut a face, in photographs where YuNet finds exactly one.

python tools/face_cuts.py --face-detector yunet.onnx --gaic GAIC --fcdb FCDB --split test
"""

from argparse import ArgumentParser
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from fastcrop.training import Cropper
from fastcrop.training.crops.teacher.faces import CONFIDENT, FaceDetector
from fastcrop.training.data import best_crops, gaic
from fastcrop.training.photos import read_photo

SHAPES = (None, "1:1", "16:9", "9:16", "3:1")
WHOLE = 0.9  # the share of a face's box that must be kept


def single_faces(paths: Sequence[Path], detect: FaceDetector) -> dict[Path, Tensor]:
    """The face's corners, in pixels."""
    found = {}
    for path in paths:
        faces = detect(photo := read_photo(path))
        if len(confident := faces[faces[:, 4] >= CONFIDENT]) == 1:
            found[path] = confident[0, :4].clamp(0, 1) * torch.tensor(photo.size * 2)
    return found


def is_cut(face: Tensor, box: Tensor) -> bool:
    inside = (face[2:].minimum(box[2:]) - face[:2].maximum(box[:2])).clamp(min=0)
    return bool(inside.prod() < WHOLE * (face[2:] - face[:2]).prod())


def count_cuts(cropper: Cropper, faces: dict[Path, Tensor], shape: str | None) -> tuple[int, int, int]:
    """The faces that a window could hold, those that the cropper cuts, and those that a centred one does."""
    held = cut = cut_by_centre = 0
    for face, (_, result) in zip(faces.values(), cropper.map(list(faces), aspect=shape), strict=True):
        if isinstance(result, Exception):
            raise result
        box, frame = torch.tensor(result.crops[0].box), torch.tensor([result.width, result.height])
        sides = box[2:] - box[:2]
        if shape is None or (face[2:] - face[:2] <= sides).all():
            held += 1
            cut += is_cut(face, box)
            cut_by_centre += is_cut(face, torch.cat([frame - sides, frame + sides]) / 2)
    return held, cut, cut_by_centre


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--face-detector", type=Path, required=True, help="YuNet's ONNX file")
    parser.add_argument("--gaic", type=Path, required=True)
    parser.add_argument("--fcdb", type=Path, required=True)
    parser.add_argument("--split", choices=["val", "test"], default="val")
    parser.add_argument("--weights", type=Path, nargs="+", default=[None], help="default: the packaged model")
    args = parser.parse_args()
    examples = [*gaic.list_split(args.gaic, args.split), *best_crops.list_fcdb(args.fcdb, args.split)]
    faces = single_faces([path for path, _ in examples if path.is_file()], FaceDetector(args.face_detector))
    for weights in args.weights:
        print(f"{weights or 'The packaged model'}\n{'shape':8}{'faces':>8}{'cut':>8}{'centred':>8}")
        cropper = Cropper(weights)
        for shape in SHAPES:
            print("{:8}{:8}{:8}{:8}".format(shape or "free", *count_cuts(cropper, faces, shape)))


if __name__ == "__main__":
    main()
