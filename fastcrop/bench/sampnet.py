"""SAMP-Net as a whole, on files of CADB's size: a training epoch, and scoring a folder."""

import json
import os
from collections import deque
from collections.abc import Iterator
from contextlib import redirect_stdout
from dataclasses import replace
from functools import partial
from io import StringIO
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

import torch

from fastcrop.bench import sampnet_peer
from fastcrop.bench.case import Settings
from fastcrop.bench.job import Job
from fastcrop.bench.photo_jobs import run_command, write_photos
from fastcrop.bench.timing import Work
from fastcrop.training import create_model
from fastcrop.training.sampnet import cadb
from fastcrop.training.sampnet.presets import PRESETS
from fastcrop.training.sampnet.recipe import ScoreRecipe
from fastcrop.training.speedups import Speedups
from fastcrop.training.trainer import Trainer

TITLE = "SAMP-Net"
_SIZE = (1024, 683)
_PEERS = {"authors' code": False, "the same, tuned": True}
_NO_PEER = "to add the authors' code, put its SAMPNet folder on PYTHONPATH and install torchvision and OpenCV"


def cases(settings: Settings) -> Iterator[Job]:
    count = (2048 if settings.on_gpu else 128) // (8 if settings.quick else 1)
    peers = _PEERS if sampnet_peer.is_installed() else {}
    job = partial(Job, unit="photos", warm_up=settings.on_gpu or not settings.quick)
    with TemporaryDirectory() as scratch, mock.patch.dict(os.environ, FASTCROP_CACHE=f"{scratch}/cache"):
        root, weights = Path(scratch, "CADB"), Path(scratch, "samp_net.pth")
        names = _write_dataset(root, count)
        torch.save(create_model("sampnet").state_dict(), weights)
        score = [
            "score",
            f"{root}/images",
            "--weights",
            str(weights),
            "--json",
            "--device",
            settings.device.type,
        ]
        yield job(
            "Scoring a folder",
            len(names),
            ours=partial(run_command, score),
            peers={
                name: partial(sampnet_peer.score, root, names, weights, settings, tuned=tuned)
                for name, tuned in peers.items()
            },
            remark=None if peers else lambda: _NO_PEER,
        )

        usual = Speedups(bf16=settings.dtype == torch.bfloat16, compile=False)
        epochs = {"Epoch": usual}
        if not settings.quick:
            epochs["Epoch, no cache"] = replace(usual, cache=False)
            epochs |= {"Epoch, no CUDA graph": replace(usual, cuda_graph=False)} if settings.on_gpu else {}
        for name, speedups in epochs.items():
            theirs = {peer: sampnet_peer.epoch(root, settings, tuned=tuned) for peer, tuned in peers.items()}
            yield job(name, count, ours=_epoch(root, Path(scratch, name), settings, speedups), peers=theirs)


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


def _epoch(root: Path, out: Path, settings: Settings, speedups: Speedups) -> Work:
    config, schedule, _ = PRESETS["paper"]
    with redirect_stdout(StringIO()):
        recipe = ScoreRecipe(root, config, from_scratch=True)
        trainer = Trainer(recipe, schedule, out, settings.device.type, speedups)
    return lambda: deque(trainer.steps(trainer.position.step + trainer.epoch_steps), maxlen=0)
