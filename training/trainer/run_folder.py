"""A run's output folder: whose it is, and the checkpoint that resumes it."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from torch import Tensor, nn

from fastcrop.training.runtime.storage import (
    decode_record,
    encode_record,
    write_atomically,
)
from fastcrop.training.trainer.checkpoint import Checkpoint, Position, read_checkpoint, write_checkpoint
from fastcrop.training.trainer.options import RunOptions, remedy
from fastcrop.training.weights import save_model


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

    def read(self) -> Checkpoint:
        """The run's checkpoint, or an empty one for a new run."""
        self._check_owner()
        self._known_checkpoint = self._checkpoint_stamp()
        if self._known_checkpoint is None:
            return Checkpoint()
        checkpoint = read_checkpoint(self.checkpoint)
        if checkpoint.options and (changes := self._options.differences(checkpoint.options)):
            raise ValueError(
                f"{self.checkpoint} is another run's ({'; '.join(changes[:3])}): "
                "put this run's back, or use another folder"
            )
        self._metrics_bytes = checkpoint.metrics_bytes
        return checkpoint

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
        if self._known_checkpoint is None:  # so that results without a checkpoint are never a crash's
            self._write_checkpoint(Position(), {}, logged=0)

    def save(self, position: Position, state: Mapping[str, Tensor], model: nn.Module) -> None:
        self.metrics.touch()
        self._write_checkpoint(position, state, logged=self.metrics.stat().st_size)
        save_model(model, self.last)

    def _write_checkpoint(self, position: Position, state: Mapping[str, Tensor], *, logged: int) -> None:
        write_checkpoint(self.checkpoint, Checkpoint(position, state, logged, self._options.record))
        self._known_checkpoint, self._metrics_bytes = self._checkpoint_stamp(), logged

    def _check_owner(self) -> None:
        """Refuses a folder that is another run's, or holds files that this run would overwrite."""
        if self.path.exists() and not self.path.is_dir():
            raise NotADirectoryError(f"{self.path} is a file; the output needs a folder")
        results = [file for file in (self.best, self.last, self.metrics, self.tensorboard) if file.exists()]
        if not self.options.exists():
            for file in filter(Path.exists, (*results, self.checkpoint)):
                raise FileExistsError(
                    f"{file} is not this run's and would be overwritten: use another folder"
                )
            return
        self._check_options(decode_record("options", self.options.read_bytes(), self.options))
        if results and not self.checkpoint.exists():
            raise FileNotFoundError(
                f"{self.checkpoint} is missing, and starting again would overwrite {results[0]}: "
                "use another folder"
            )

    def _check_options(self, saved: Mapping[str, Any]) -> None:
        if changes := self._options.differences(saved):
            raise ValueError(
                f"{self.path} holds a different run ({'; '.join(changes[:3])}): "
                f"{remedy(changes, self.options)}, or use another folder"
            )

    def _checkpoint_stamp(self) -> tuple[int, int] | None:
        if not self.checkpoint.exists():
            return None
        status = self.checkpoint.stat()
        return status.st_ino, status.st_mtime_ns
