"""A run's metrics as JSON Lines and as TensorBoard's curves."""

import json
import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from fastcrop.training.runtime.extras import import_extra
from fastcrop.training.runtime.storage import naming
from fastcrop.training.trainer.run_folder import RunFolder


class RunLog:
    def __init__(self, folder: RunFolder, first_step: int) -> None:
        self._folder, self._first_step = folder, first_step
        self._board: Any = None
        self._unwritten: list[tuple[int, int, Mapping[str, float], Mapping[str, float]]] = []

    def step(
        self, step: int, epoch: int, metrics: Mapping[str, float], throughput: Mapping[str, float]
    ) -> None:
        """Noted until `write_steps`. `throughput` stays out of the JSON, which every repeat shares."""
        self._unwritten.append((step, epoch, metrics, throughput))

    def write_steps(self) -> None:
        steps, self._unwritten = self._unwritten, []
        for step, epoch, metrics, throughput in steps:
            self._append({"step": step, "epoch": epoch, **metrics})
            self._plot(step, "train", metrics)
            self._plot(step, "speed", throughput)

    def validation(
        self,
        step: int,
        epoch: int,
        metrics: Mapping[str, float],
        baselines: Mapping[str, Mapping[str, float]],
        pictures: Tensor | None,
    ) -> None:
        self.write_steps()
        self._append({"step": step, "epoch": epoch, "validation": metrics, "baselines": baselines})
        self._plot(step, "validation", metrics)
        if pictures is not None:
            self._board.add_images("validation/samples", pictures, step, dataformats="NHWC")

    def flush(self) -> None:
        if self._board is not None:
            with naming(self._folder.tensorboard):
                self._board.flush()

    def close(self) -> None:
        self.write_steps()
        if self._board is not None:
            with naming(self._folder.tensorboard):
                self._board.close()

    def _append(self, record: Mapping[str, Any]) -> None:
        self._folder.claim()
        with naming(self._folder.metrics), self._folder.metrics.open("a", encoding="utf-8") as file:
            print(json.dumps(_strict(record)), file=file)

    def _plot(self, step: int, group: str, metrics: Mapping[str, float]) -> None:
        with naming(self._folder.tensorboard):
            if self._board is None:  # purging hides what an interrupted run plotted after its checkpoint
                writer = import_extra("torch.utils.tensorboard").SummaryWriter
                self._board = writer(str(self._folder.tensorboard.absolute()), purge_step=self._first_step)
            for name, metric in metrics.items():
                self._board.add_scalar(f"{group}/{name}", float(metric), step)


def _strict(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    if isinstance(value, Mapping):
        return {name: _strict(item) for name, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value
