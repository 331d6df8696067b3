"""SAMP-Net as a whole, on files of CADB's size: a training epoch, and scoring a folder."""

import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch

from fastcrop.bench.harness.case import Settings
from fastcrop.bench.harness.epoch import epoch_jobs, scratch_folder
from fastcrop.bench.harness.job import Job
from fastcrop.bench.harness.photo_files import write_photos
from fastcrop.bench.harness.timing import Work
from fastcrop.bench.peers import sampnet as sampnet_peer
from fastcrop.training import Scorer, create_model
from fastcrop.training.data import cadb
from fastcrop.training.inference.pipeline import Failure
from fastcrop.training.sampnet.presets import PRESETS
from fastcrop.training.sampnet.recipe import ScoreRecipe

TITLE = "SAMP-Net"
_SIZE = (1024, 683)
_PEERS = {"authors' code": False, "the same, tuned": True}
_NO_PEER = "to add the authors' code, put its SAMPNet folder on PYTHONPATH and install torchvision and OpenCV"


def cases(settings: Settings) -> Iterator[Job]:
    count = (2048 if settings.on_gpu else 128) // (8 if settings.quick else 1)
    peers = _PEERS if sampnet_peer.is_installed() else {}
    with scratch_folder() as scratch:
        root, weights = Path(scratch, "CADB"), Path(scratch, "samp_net.pth")
        names = _write_dataset(root, count)
        torch.save(create_model("sampnet").state_dict(), weights)
        yield Job(
            "Scoring a folder",
            len(names),
            "photos",
            ours=partial(_score, root / "images", weights, settings),
            peers={
                name: partial(sampnet_peer.score, root, names, weights, settings, tuned=tuned)
                for name, tuned in peers.items()
            },
            warm_up=settings.on_gpu or not settings.quick,
            remark=None if peers else lambda: _NO_PEER,
        )

        def baselines(settings: Settings) -> dict[str, Work]:
            return {name: sampnet_peer.epoch(root, settings, tuned=tuned) for name, tuned in peers.items()}

        config, schedule = PRESETS["paper"]
        yield from epoch_jobs(
            "Epoch", ScoreRecipe(root, config, from_scratch=True), schedule, settings, baselines
        )


def _score(folder: Path, weights: Path, settings: Settings) -> None:
    for _, outcome in Scorer(weights, device=settings.device.type).map(folder):
        if isinstance(outcome, Failure):
            raise RuntimeError(outcome)


def _write_dataset(root: Path, count: int) -> list[str]:
    """`count` images to train on, and one for each other split."""
    names = [path.name for path in write_photos(root / "images", count + 2, _SIZE)]
    files = {
        cadb.SPLIT_FILE: {"train": names[2:], "val": names[:1], "test": names[1:2]},
        cadb.SCORES_FILE: {name: {"dist": [0.0, 0.4, 0.4, 0.2, 0.0], "mean": 2.8} for name in names},
        cadb.ATTRIBUTES_FILE: {name: dict.fromkeys(cadb.ATTRIBUTE_KEYS, 0.2) for name in names},
        cadb.WEIGHTS_FILE: dict.fromkeys(names, 1.0),
    }
    for name, contents in files.items():
        (root / name).write_text(json.dumps(contents))
    return names
