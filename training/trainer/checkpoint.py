"""The file that resumes a run: its position and tensors, whose run it is, and a checksum."""

import hashlib
import json
import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fastcrop.training.runtime.storage import read_tensors, write_tensors

_PLATEAU_THRESHOLD = 1e-4


@dataclass
class Position:
    """How far a run has come."""

    step: int = 0
    skipped: int = 0  # steps left out for a loss or gradient that was not finite
    skipped_in_a_row: int = 0
    best_epoch: int = 0
    best: dict[str, float] | None = None  # that epoch's validation metrics
    plateaus: int = 0
    plateau_score: float | None = None  # the last that counted as progress
    stalled: int = 0  # validations since then, or since the last plateau

    def watch_for_plateau(self, score: float, patience: int) -> None:
        """The rule of PyTorch's ReduceLROnPlateau, with its defaults. A higher score is better."""
        mark = self.plateau_score
        if math.isfinite(score) and (mark is None or score > mark + _PLATEAU_THRESHOLD * abs(mark)):
            self.plateau_score, self.stalled = score, 0
        elif self.stalled < patience:
            self.stalled += 1
        else:
            self.plateaus, self.stalled = self.plateaus + 1, 0


@dataclass
class Checkpoint:
    position: Position = field(default_factory=Position)
    state: Mapping[str, Tensor] = field(default_factory=dict)  # empty before the first step
    metrics_bytes: int = 0  # how much of the log it accounts for
    options: Mapping[str, Any] | None = None  # formats 1 and 2 have neither these nor a checksum


def write_checkpoint(path: Path, checkpoint: Checkpoint) -> None:
    state = {name: tensor.detach().cpu().contiguous() for name, tensor in checkpoint.state.items()}
    record = asdict(checkpoint.position)
    record |= {"metrics_bytes": checkpoint.metrics_bytes, "options": checkpoint.options}
    write_tensors(path, "checkpoint", state, record | {"sha256": _checksum(state, record)})


def read_checkpoint(path: Path) -> Checkpoint:
    state, record = read_tensors(path, "checkpoint")
    damaged = ValueError(f"{path} is damaged: restore it from a copy, or start again in another folder")
    if "options" in record and record.pop("sha256", None) != _checksum(state, record):
        raise damaged
    try:
        metrics_bytes, options = record.pop("metrics_bytes"), record.pop("options", None)
        position = Position(**record)
    except (KeyError, TypeError) as error:
        raise damaged from error
    # Adam's counters end the file, so they show a zeroed tail where there is no checksum.
    counters = [tensor for name, tensor in state.items() if name.startswith("step/")]
    if options is None and position.step > position.skipped and not all(counters):
        raise damaged
    return Checkpoint(position, state, metrics_bytes, options)


def _checksum(state: Mapping[str, Tensor], record: Mapping[str, Any]) -> str:
    digest = hashlib.sha256(json.dumps(record, sort_keys=True).encode())
    for name, tensor in sorted(state.items()):
        digest.update(name.encode())
        digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
