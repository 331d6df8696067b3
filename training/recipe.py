"""What the trainer needs to know about a task."""

from abc import ABC, abstractmethod
from argparse import ArgumentParser
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from torch import Tensor, nn

from fastcrop.training.data.split import Batch, Split
from fastcrop.training.schedule import Schedule

Figures = dict[str, float]


@dataclass(frozen=True)
class Preset:
    """A named way to train. It unpacks as `config, schedule`."""

    summary: str
    config: Any  # the model's
    schedule: Schedule
    settings: Mapping[str, Any] = field(default_factory=dict)  # fields of the recipe

    def __iter__(self) -> Iterator[Any]:
        return iter((self.config, self.schedule))


@dataclass
class Recipe(ABC):
    """A task. Creating one reads no data, so the same class serves training and evaluation.

    A subclass is a dataclass, and gives its own fields defaults. Those that are not paths are saved with
    the run as its settings; `inputs` answers for the files.
    """

    root: Path
    config: Any  # the model's

    monitor: ClassVar[str]  # the validation figure that picks the best epoch
    lower_is_better: ClassVar[bool] = False
    draws = 0  # random numbers that `losses` needs for each example

    # What `fastcrop train` shows and offers.
    summary: ClassVar[str]
    dataset: ClassVar[str]  # what `root` holds
    presets: ClassVar[Mapping[str, Preset]]  # the default comes first

    @classmethod  # noqa: B027
    def add_flags(cls, parser: ArgumentParser) -> None:
        """A flag has no default, and replaces the field of its name in the configuration or the recipe."""

    @abstractmethod
    def build_model(self) -> nn.Module:
        """The model at its starting weights. What is under its `backbone` learns at the backbone's rate."""

    @abstractmethod
    def inputs(self) -> dict[str, Any]:
        """Fingerprints of the files that a run depends on."""

    @abstractmethod
    def load(self, split: str) -> Split:
        """Read and check "train", "val" or "test"."""

    @abstractmethod
    def losses(self, model: Any, batch: Batch) -> Batch:
        """The "loss" and any other scalars to log: sums over `batch`, divided by the whole step's totals.

        A step may be shared among processes and passes, whose results are added. So beside the split's
        tensors, `batch` holds the step's number of "examples", and under the name of each of the split's
        `counts` its sum over the step, at least 1. "random" is (batch, draws), uniform in [0, 1).

        This runs on the device, under autocast, and is compiled and captured: it must not read a tensor's
        value, make a tensor from a list, or change `batch`.
        """

    @abstractmethod
    def predict(self, model: Any, batch: Batch) -> Batch:
        """Tensors with a row for each example. This runs on the device, under autocast, without gradients."""

    @abstractmethod
    def figures(self, predictions: Batch, data: Split) -> Figures:
        """The metrics of a whole split, from its predictions in order, on the CPU."""

    def baselines(self, data: Split) -> dict[str, Figures]:
        """The figures of answers that need no model, by name."""
        return {}

    def notes(self) -> list[str]:
        """What a person should know before the first step."""
        return []

    def pictures(self, predictions: Batch, batch: Batch) -> Tensor | None:
        """Some validation examples with their predictions drawn: (examples, H, W, 3) bytes, on the CPU."""
        return None
