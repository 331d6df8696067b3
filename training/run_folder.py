"""A run's output folder: whose it is, its log, and the checkpoint that resumes it."""

import json
import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from fastcrop.training.options import RunOptions
from fastcrop.training.storage import (
    decode_record,
    encode_record,
    read_tensors,
    write_atomically,
    write_tensors,
)
from fastcrop.training.weights import load_exactly, save_model


@dataclass
class Position:
    """How far a run has come."""

    step: int = 0
    skipped: int = 0  # steps left out for a loss or gradient that was not finite
    best_epoch: int = 0
    best: dict[str, float] | None = None  # that epoch's validation figures


class RunFolder:
    """Refuses a folder that is another run's, or holds files that this run would overwrite."""

    def __init__(self, path: Path, options: RunOptions) -> None:
        self.path = path
        self.options = path / "options.json"
        self.metrics = path / "metrics.jsonl"
        self.checkpoint = path / "checkpoint.safetensors"
        self.best = path / "best.safetensors"
        self.last = path / "last.safetensors"
        self._options_text = encode_record("options", options.record)
        if path.exists() and not path.is_dir():
            raise NotADirectoryError(f"{path} is a file; the output needs a folder")
        if self.options.exists():
            self._check_same_run(options)
        elif taken := [
            file for file in (self.metrics, self.checkpoint, self.best, self.last) if file.exists()
        ]:
            raise FileExistsError(
                f"{taken[0]} is not this run's and would be overwritten: use another folder"
            )

    def _check_same_run(self, options: RunOptions) -> None:
        if changes := options.differences(decode_record("options", self.options.read_bytes(), self.options)):
            raise ValueError(
                f"{self.path} holds a different run ({'; '.join(changes[:3])}): "
                f"repeat its options, as --options {self.options} does, or use another folder"
            )

    def log(self, **record: Any) -> None:
        # Claimed only now, so that a run that never managed a step can be retried with other options.
        if not self.options.exists():
            self.path.mkdir(parents=True, exist_ok=True)
            write_atomically(self.options, f"{self._options_text}\n".encode())
        strict = {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in record.items()}
        with self.metrics.open("a", encoding="utf-8") as file:
            print(json.dumps(strict), file=file)

    def save(self, model: nn.Module, optimizer: Optimizer, position: Position) -> None:
        tensors = model.state_dict(prefix="model/")
        for name, parameter in model.named_parameters():
            for moment, tensor in optimizer.state.get(parameter, {}).items():
                tensors[f"{moment}/{name}"] = tensor
        self.metrics.touch()
        record = {**asdict(position), "metrics_bytes": self.metrics.stat().st_size}
        write_tensors(self.checkpoint, "checkpoint", tensors, record)
        save_model(model, self.last)  # second, so that it never exists without a checkpoint

    def resume(self, model: nn.Module, optimizer: Optimizer) -> Position:
        """Restore the checkpoint, if there is one, and forget whatever was logged after it."""
        position, logged = Position(), 0
        if self.checkpoint.exists():
            tensors, record = read_tensors(self.checkpoint, "checkpoint")
            logged = record.pop("metrics_bytes")
            position = Position(**record)
            self._restore(model, optimizer, tensors)
        elif self.last.exists():
            raise FileNotFoundError(
                f"{self.checkpoint} is missing, and starting again would overwrite {self.last}: "
                "use another folder"
            )
        if self.metrics.exists() and self.metrics.stat().st_size > logged:
            with self.metrics.open("r+b") as file:
                file.truncate(logged)
        return position

    def _restore(self, model: nn.Module, optimizer: Optimizer, tensors: Mapping[str, Tensor]) -> None:
        parts: dict[str, dict[str, Tensor]] = {}
        for key, tensor in tensors.items():
            part, name = key.split("/", 1)
            parts.setdefault(part, {})[name] = tensor
        load_exactly(model, parts.pop("model"), self.checkpoint)
        parameters = dict(model.named_parameters())
        for moment, named in parts.items():
            for name, tensor in named.items():
                optimizer.state[parameters[name]][moment] = tensor.to(parameters[name].device)
