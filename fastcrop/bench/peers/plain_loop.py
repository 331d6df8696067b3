"""An AesCrop stage as an ordinary PyTorch loop, whose loader decodes and augments every photograph.

It has fused AdamW and workers that stay and pin memory, and it reads no loss back.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, default_collate

from fastcrop.bench.harness.case import Settings
from fastcrop.bench.harness.timing import Work
from fastcrop.bench.peers.plain_model import plain_operators, use_authors_backbones
from fastcrop.testing import TOLERANCE, relative_error
from fastcrop.training.aescrop.stage import Stage
from fastcrop.training.photos import square_pixels
from fastcrop.training.recipe import Batch
from fastcrop.training.runtime.devices import mixed_precision
from fastcrop.training.schedule import Schedule
from fastcrop.training.speedups import Speedups
from fastcrop.training.trainer.batches import Batches

_TF32_TOLERANCE = 1e-3  # cuDNN's convolutions use it by default


@dataclass
class _Examples(Dataset[Batch]):
    recipe: Stage
    paths: list[Path]
    labels: Batch

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> Batch:
        return self.read(index, torch.rand(self.recipe.draws))

    def read(self, index: int, random: Tensor) -> Batch:
        with Image.open(self.paths[index]) as photo:
            pixels = square_pixels(photo, self.recipe.config.image_size)
        row = {name: rows[index] for name, rows in self.labels.items()}
        batch = self.recipe.augment(default_collate([row | {"pixels": pixels, "random": random}]))
        return {name: batch[name][0] for name in (*row, "images")}


class PlainLoop:
    def __init__(self, recipe: Stage, schedule: Schedule, settings: Settings) -> None:
        self.recipe, self.schedule, self.device = recipe, schedule, settings.device
        self.bf16, self.data = settings.dtype == torch.bfloat16, recipe.load("train")
        labels = {**self.data.labels, **self.data.counts}
        self.examples = _Examples(recipe, list(self.data.photos[0].paths), labels)
        self._augmented = copy(recipe)
        vars(self._augmented)["augment"] = lambda batch: batch  # the loader has done it

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        totals = {name: batch[name].sum().clamp(min=1) for name in self.data.counts}
        totals["examples"] = torch.tensor(len(batch["images"]))
        batch = {name: tensor.to(self.device, non_blocking=True) for name, tensor in batch.items()}
        with plain_operators(), mixed_precision(self.device, enabled=self.bf16):
            return self._augmented.losses(model, batch | totals)["loss"]

    def first_losses(self, ours: nn.Module, theirs: nn.Module) -> tuple[Tensor, Tensor]:
        """The trainer's loss and this loop's on the same photographs and random numbers, without dropout."""
        (work,) = Batches(self.data, self.schedule, self.recipe.draws, self.device, Speedups()).of(range(1))
        (batch,) = work.passes
        with mixed_precision(self.device, enabled=self.bf16):
            expected = self.recipe.losses(ours.eval(), batch)["loss"]
        rows = map(self.examples.read, work.indices.tolist(), batch["random"].cpu())
        return expected, self.loss(theirs.eval(), default_collate(list(rows)))

    def models(self, *, authors: bool) -> tuple[nn.Module, nn.Module]:
        """The trainer's model and this loop's, with the same weights."""
        ours, theirs = (self.recipe.build_model().to(self.device) for _ in range(2))
        for parameter in ours.parameters():
            if not parameter.any():  # the box head's zeros would hide most of the network from the loss
                nn.init.normal_(parameter, std=0.02)
        theirs.load_state_dict(ours.state_dict())
        if authors:
            use_authors_backbones(theirs, self.device)
        return ours, theirs

    def epoch(self, model: nn.Module) -> Work:
        schedule, trained = self.schedule, {n: p for n, p in model.named_parameters() if p.requires_grad}
        groups = [
            {"params": [p for name, p in trained.items() if name.startswith("backbone.") == inside], "lr": lr}
            for inside, lr in ((False, schedule.learning_rate), (True, schedule.backbone_learning_rate))
        ]
        optimizer = torch.optim.AdamW(groups, weight_decay=schedule.weight_decay, fused=True)
        loader = DataLoader(
            self.examples,
            schedule.batch_size,
            shuffle=True,
            num_workers=min(os.cpu_count() or 1, 16),
            pin_memory=self.device.type == "cuda",
            persistent_workers=True,
        )

        def run() -> None:
            model.train()
            for batch in loader:
                optimizer.zero_grad()
                self.loss(model, batch).backward()
                nn.utils.clip_grad_norm_(trained.values(), schedule.max_gradient_norm)
                optimizer.step()

        return run


@contextmanager
def plain_epoch(recipe: Stage, schedule: Schedule, settings: Settings, *, authors: bool) -> Iterator[Work]:
    """On VMamba's own code if `authors`, and otherwise on fastcrop's backbone."""
    loop = PlainLoop(recipe, schedule, settings)
    ours, theirs = loop.models(authors=authors)
    with torch.no_grad():
        difference = relative_error(*reversed(loop.first_losses(ours, theirs)))
    if not difference <= max(TOLERANCE[settings.dtype], _TF32_TOLERANCE * settings.on_gpu):
        raise ValueError(f"its loss differs from fastcrop's by {difference:.1e}")
    yield loop.epoch(theirs)
