"""The result of an evaluation, for a person or a program."""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import torch
from rich.console import Console
from torch import Tensor, nn

from fastcrop.training.evaluation.predictions import first_not_finite, predict
from fastcrop.training.evaluation.tables import figure_table, show, shown
from fastcrop.training.recipe import Batch, Figures, Recipe, Split

Intervals = dict[str, tuple[float, float]]

RESAMPLES = 2000


@dataclass
class Report:
    facts: dict[
        str, Any
    ]  # the "dataset", "split" and number of "images", and whatever else shaped the result
    figures: Figures
    baselines: dict[str, Figures] = field(default_factory=dict)
    notes: Sequence[str] = ()
    intervals: Intervals = field(default_factory=dict)
    gains: Intervals = field(default_factory=dict)  # of each figure less the first baseline's

    @classmethod
    def of(cls, recipe: Recipe, model: nn.Module, dataset: str, split: str, batch_size: int) -> Self:
        """The recipe's own figures, computed on the model's device."""
        data = recipe.load(split)
        figures = recipe.figures(exact_predictions(recipe, model, data, batch_size), data)
        return cls({"dataset": dataset, "split": split, "images": len(data)}, figures, recipe.baselines(data))

    def record(self) -> dict[str, Any]:
        optional = {"intervals": self.intervals, "baselines": self.baselines, "gain_intervals": self.gains}
        return self.facts | self.figures | {name: part for name, part in optional.items() if part}

    def show(self) -> None:
        columns = {
            "model": shown(self.figures),
            "95% interval": {
                name: f"{show(low)} to {show(high)}" for name, (low, high) in self.intervals.items()
            },
            **{name: shown(figures) for name, figures in self.baselines.items()},
            "difference, 95%": {
                name: f"{low:+.3g} to {high:+.3g}" for name, (low, high) in self.gains.items()
            },
        }
        table = figure_table("", {name: cells for name, cells in columns.items() if cells})
        console = Console(markup=False, highlight=False)
        console.print("{dataset}, {split} split: {images:,} images".format_map(self.facts))
        console.print(table)
        for note in self.notes:
            console.print(note, soft_wrap=True)


class Evaluation(NamedTuple):
    """What `fastcrop eval` shows, offers and runs for one kind of model."""

    summary: str
    add_flags: Callable[[ArgumentParser], None]
    run: Callable[[Namespace, torch.device], Report]
    splits: Sequence[str] = ("train", "val", "test")  # the default comes last


def exact_predictions(recipe: Recipe, model: nn.Module, data: Split, batch_size: int) -> Batch:
    """In float32, so that a figure does not depend on the device. An answer that is not finite raises."""
    predictions = predict(recipe, model, data, batch_size, bf16=False)
    if (name := first_not_finite(predictions, data)) is not None:
        raise ValueError(f"the model's answer for {name!r} is not finite")
    return predictions


def bootstrap(scores: Mapping[str, Tensor], seed: int) -> Intervals:
    """The percentile interval, 95%, of each mean over the images. `scores` hold one value an image."""
    values, generator = torch.stack(list(scores.values()), 1).double(), torch.Generator().manual_seed(seed)
    draws = (torch.randint(len(values), (len(values),), generator=generator) for _ in range(RESAMPLES))
    means = torch.stack([values[images].mean(0) for images in draws])
    lows, highs = means.quantile(means.new_tensor([0.025, 0.975]), dim=0).tolist()
    return dict(zip(scores, zip(lows, highs, strict=True), strict=True))
