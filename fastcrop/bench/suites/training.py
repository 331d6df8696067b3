"""An epoch of each of AesCrop's three stages, on made-up files in its dataset's layout."""

import json
import math
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from fastcrop.bench.harness.case import Settings
from fastcrop.bench.harness.epoch import epoch_jobs, scratch_folder
from fastcrop.bench.harness.job import Job, Runner
from fastcrop.bench.harness.photo_files import write_photos
from fastcrop.bench.peers import vmamba as vmamba_peer
from fastcrop.bench.peers.plain_loop import plain_epoch
from fastcrop.training.aescrop import composition, detection, recipe
from fastcrop.training.aescrop.classifier import COMPOSITIONS, CompositionClassifier
from fastcrop.training.aescrop.network import COCO_CLASSES
from fastcrop.training.aescrop.stage import Stage
from fastcrop.training.schedule import Schedule
from fastcrop.training.weights import save_model

TITLE = "Training"
_SIZE, _COCO_SIZE = (1024, 683), (640, 480)
_RATED_CROPS, _MEAN_OBJECTS = 90, 7


def cases(settings: Settings) -> Iterator[Job]:
    preset = "paper" if settings.on_gpu else "small"
    count = (128 if settings.quick else 1024) if settings.on_gpu else (8 if settings.quick else 32)
    for name in ["aescrop"] if settings.quick else STAGES:
        with scratch_folder() as root:
            stage, schedule = STAGES[name](root, preset, math.ceil(count / 0.9))  # a tenth is held out
            yield from epoch_jobs(name, stage, schedule, settings, partial(_baselines, stage, schedule))


def _baselines(stage: Stage, schedule: Schedule, settings: Settings) -> dict[str, Runner]:
    backbones = {vmamba_peer.label(settings.device): True} if vmamba_peer.runs_on(settings.device) else {}
    return {
        f"plain loop, {name}": plain_epoch(stage, schedule, settings, authors=authors)
        for name, authors in (backbones | {"our backbone": False}).items()
    }


def _cropping(root: Path, preset: str, count: int) -> tuple[Stage, Schedule]:
    random, (width, height) = np.random.default_rng(0), _SIZE
    (root / "annotations").mkdir()
    for photo in write_photos(root / "images" / "train", count, _SIZE):
        corners = (random.uniform(0, 0.3, (_RATED_CROPS, 4)) + np.array([0, 0, 0.7, 0.7])) * (
            [height, width] * 2
        )
        scores = random.uniform(1, 4.3, (_RATED_CROPS, 1))  # about 8 are good
        np.savetxt(root / "annotations" / f"{photo.stem}.txt", np.hstack([corners, scores]), "%.2f")
    (config, schedule), weights = recipe.PRESETS[preset], root / "classifier.safetensors"
    save_model(CompositionClassifier(composition.PRESETS[preset].config), weights)
    return recipe.CropRecipe(root, config, classifier_weights=weights), schedule


def _composition(root: Path, preset: str, count: int) -> tuple[Stage, Schedule]:
    photos = write_photos(root / "train_img", count, _SIZE)
    photos[0].rename(photos[0].with_stem(f"{count:04}"))  # they are numbered from 1
    flags = np.eye(len(COMPOSITIONS))[np.arange(count) % len(COMPOSITIONS)]
    np.savetxt(root / "train_label.txt", flags, "%d")
    config, schedule = composition.PRESETS[preset]
    return composition.CompositionRecipe(root, config), schedule


def _detection(root: Path, preset: str, count: int) -> tuple[Stage, Schedule]:
    random, (width, height) = np.random.default_rng(0), _COCO_SIZE
    images = [
        {"id": index, "file_name": photo.name, "width": width, "height": height}
        for index, photo in enumerate(write_photos(root / "train2017", count, _COCO_SIZE))
    ]
    annotations = [
        {"image_id": index, "category_id": int(random.integers(COCO_CLASSES)), "bbox": box.tolist()}
        for index in range(count)
        for box in random.uniform(0.02, 0.5, (random.geometric(1 / _MEAN_OBJECTS), 4)) * (_COCO_SIZE * 2)
    ]
    (root / "instances_train2017.json").write_text(json.dumps({"images": images, "annotations": annotations}))
    config, schedule = detection.PRESETS[preset]
    return detection.DetectionRecipe(root, config), schedule


STAGES = {"aescrop": _cropping, "composition": _composition, "detection": _detection}
