"""A run's output folder: whose it is, and the checkpoint that resumes it."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

from filelock import FileLock, Timeout
from torch import Tensor, nn

from fastcrop.training.runtime.storage import (
    decode_record,
    encode_record,
    read_tensors,
    write_atomically,
    write_tensors,
)
from fastcrop.training.trainer.options import RunOptions
from fastcrop.training.weights import save_model

_PLATEAU_THRESHOLD = 1e-4


@dataclass
class Position:
    """How far a run has come."""

    step: int = 0
    skipped: int = 0  # steps left out for a loss or gradient that was not finite
    best_epoch: int = 0
    best: dict[str, float] | None = None  # that epoch's validation figures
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


class RunFolder:
    """Nothing is written before `locked`. Under torchrun only the first process uses the folder."""

    def __init__(self, path: Path, options: RunOptions) -> None:
        self.path, self._options = path, options
        self.options = path / "options.json"
        self.metrics = path / "metrics.jsonl"
        self.tensorboard = path / "tensorboard"
        self.checkpoint = path / "checkpoint.safetensors"
        self.best = path / "best.safetensors"
        self.last = path / "last.safetensors"
        self._known_checkpoint: tuple[int, int] | None = None
        self._metrics_bytes = 0

    def read(self) -> tuple[Position, dict[str, Tensor]]:
        """The checkpoint's contents, if there is one."""
        self._check_owner()
        self._known_checkpoint = self._checkpoint_stamp()
        if self._known_checkpoint is None:
            return Position(), {}
        state, record = read_tensors(self.checkpoint, "checkpoint")
        self._metrics_bytes = record.pop("metrics_bytes")
        return Position(**record), state

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other runs out, and forget whatever was logged after the checkpoint."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.path / ".fastcrop.lock").acquire(blocking=False)
        except Timeout:
            raise ValueError(f"{self.path} is in use by a run that is still going") from None
        with lock:
            self._check_owner()
            if self._checkpoint_stamp() != self._known_checkpoint:
                raise ValueError(f"another run has written {self.checkpoint} meanwhile: start this one again")
            if self.metrics.exists():
                with self.metrics.open("r+b") as file:  # a power cut can leave it short, and in mid-line
                    file.truncate(file.read(self._metrics_bytes).rfind(b"\n") + 1)
            yield

    def claim(self) -> None:
        """Called once there is a step to log, so that a run that never made one can try other options."""
        if not self.options.exists():
            write_atomically(self.options, f"{encode_record('options', self._options.record)}\n".encode())

    def save(self, position: Position, state: Mapping[str, Tensor], model: nn.Module) -> None:
        self.metrics.touch()
        logged = self.metrics.stat().st_size
        write_tensors(self.checkpoint, "checkpoint", state, {**asdict(position), "metrics_bytes": logged})
        self._known_checkpoint, self._metrics_bytes = self._checkpoint_stamp(), logged
        save_model(model, self.last)  # second, so that it never exists without a checkpoint

    def _check_owner(self) -> None:
        """Refuses a folder that is another run's, or holds files that this run would overwrite."""
        if self.path.exists() and not self.path.is_dir():
            raise NotADirectoryError(f"{self.path} is a file; the output needs a folder")
        if not self.options.exists():
            for file in filter(Path.exists, (self.metrics, self.checkpoint, self.best, self.last)):
                raise FileExistsError(
                    f"{file} is not this run's and would be overwritten: use another folder"
                )
        elif changes := self._options.differences(
            decode_record("options", self.options.read_bytes(), self.options)
        ):
            raise ValueError(
                f"{self.path} holds a different run ({'; '.join(changes[:3])}): "
                f"repeat its options, as --options {self.options} does, or use another folder"
            )
        elif self.last.exists() and not self.checkpoint.exists():
            raise FileNotFoundError(
                f"{self.checkpoint} is missing, and starting again would overwrite {self.last}: "
                "use another folder"
            )

    def _checkpoint_stamp(self) -> tuple[int, int] | None:
        if not self.checkpoint.exists():
            return None
        status = self.checkpoint.stat()
        return status.st_ino, status.st_mtime_ns
