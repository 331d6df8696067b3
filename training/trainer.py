"""The training loop that every recipe shares."""

import math
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from fastcrop.training.devices import choose_device, compute_dtype
from fastcrop.training.display import Display
from fastcrop.training.interrupts import deferred_interrupts
from fastcrop.training.run_folder import RunFolder
from fastcrop.training.schedule import Schedule
from fastcrop.training.weights import describe, save_model

SAVE_EVERY_SECONDS = 60.0
MAX_SKIPS_IN_A_ROW = 20


class Recipe(Protocol):
    """A task, as the trainer sees it."""

    monitor: str  # the validation figure that picks the best epoch; higher is better

    def build_model(self) -> nn.Module:
        """The model at its starting weights. What is under its `backbone` learns at the backbone's rate."""

    def inputs(self) -> dict[str, Any]:
        """Fingerprints of the files that the run depends on."""

    def load_data(self) -> int:
        """Read and check the data; returns the number of training examples."""

    def notes(self) -> list[str]:
        """What a person should know before the first step."""

    def example_name(self, index: int) -> str: ...

    def losses(self, model: Any, indices: Tensor, device: torch.device) -> dict[str, Tensor]:
        """The "loss" of those training examples, and any other scalars to log."""

    def validate(self, model: Any, batch_size: int, device: torch.device) -> dict[str, float]: ...

    def baselines(self) -> dict[str, dict[str, float]]:
        """Validation figures of answers that need no model."""


class Trainer:
    """Starts the run in `out`, or takes it up where its checkpoint left off."""

    def __init__(
        self, recipe: Recipe, schedule: Schedule, out: str | Path, device: str | None = None
    ) -> None:
        self.recipe, self.schedule, self.device = recipe, schedule, choose_device(device)
        self.display = Display(self.device)
        torch.manual_seed(schedule.seed)
        self.model = recipe.build_model().to(self.device).train()
        options = {"model": describe(self.model), "schedule": asdict(schedule), "inputs": recipe.inputs()}
        self.folder = RunFolder(Path(out), options)
        self.optimizer = _optimizer(self.model, schedule)
        self.position = self.folder.resume(self.model, self.optimizer)
        self.display.say("Reading the data.")
        self.examples = recipe.load_data()
        self.epoch_steps = schedule.steps_per_epoch(self.examples)
        self.total_steps = schedule.epochs * self.epoch_steps
        self._skips_in_a_row = 0

    def run(self, max_steps: int | None = None) -> int | None:
        """Train to the end, or until the run has `max_steps` steps; returns the signal that cut it short.

        Stopping early leaves the schedule as it is, so a later call carries on with the same run.
        """
        if max_steps is not None and max_steps < 1:
            raise ValueError(f"max_steps must be at least 1, got {max_steps}")
        position, end = self.position, min(self.total_steps, max_steps or self.total_steps)
        self._introduce()
        with deferred_interrupts() as signals:
            with self.display.progress(position.step, end):
                saved_at = time.monotonic()
                while position.step < end and not signals:
                    self._step()
                    improved = position.step % self.epoch_steps == 0 and self._finish_epoch()
                    # A new best is saved with its checkpoint, so that the two always agree.
                    if improved or time.monotonic() - saved_at >= SAVE_EVERY_SECONDS:
                        self._save()
                        saved_at = time.monotonic()
            if position.step:
                self._save()
        if not signals:
            self._report()
        if position.step < self.total_steps:
            self.display.say(f"Saved at step {position.step} of {self.total_steps}; run again to carry on.")
        return signals[0] if signals else None

    def _step(self) -> None:
        started, step = time.perf_counter(), self.position.step
        indices = self.schedule.batch(step, self.examples)
        torch.manual_seed(self.schedule.step_seed(step))  # so a checkpoint needs no generator's state
        factor = self.schedule.rate_factor(step, self.total_steps)
        for group in self.optimizer.param_groups:
            group["lr"] = factor * group["initial_lr"]
        buffers = [(buffer, buffer.clone()) for buffer in self.model.buffers()]

        self.optimizer.zero_grad()
        losses = self.recipe.losses(self.model, indices, self.device)
        losses["loss"].backward()
        norm = nn.utils.clip_grad_norm_(self.model.parameters(), self.schedule.max_gradient_norm)
        scalars = {**losses, "gradient_norm": norm}
        figures = dict(zip(scalars, torch.stack(list(scalars.values())).tolist(), strict=True))
        finite = math.isfinite(figures["loss"] + figures["gradient_norm"])
        if finite:
            self.optimizer.step()
            self._skips_in_a_row = 0
        else:
            for buffer, before in buffers:  # running statistics have already taken the bad batch in
                buffer.copy_(before)
            self._skip(indices)

        self.position.step += 1
        self._log(**figures, learning_rate=factor * self.schedule.learning_rate, skipped=not finite)
        self.display.step(figures["loss"], len(indices), time.perf_counter() - started)

    def _skip(self, indices: Tensor) -> None:
        self.position.skipped += 1
        self._skips_in_a_row += 1
        names = ", ".join(self.recipe.example_name(index) for index in indices.tolist())
        fault = f"the loss or gradient of step {self.position.step + 1} is not finite ({names})"
        if self._skips_in_a_row >= MAX_SKIPS_IN_A_ROW:
            raise ValueError(f"stopped after {MAX_SKIPS_IN_A_ROW} bad steps in a row: {fault}")
        self.display.say(f"Skipped: {fault}.")

    def _finish_epoch(self) -> bool:
        """Validate; returns whether this is the best epoch so far."""
        position, monitor = self.position, self.recipe.monitor
        epoch, figures = position.step // self.epoch_steps, self._validate()
        baselines = self.recipe.baselines()
        self._log(validation=figures, baselines=baselines)
        beside = "".join(f" ({name} {values[monitor]:.1f})" for name, values in baselines.items())
        self.display.epoch(epoch, self.schedule.epochs, f"{monitor} {figures[monitor]:.1f}{beside}")
        if position.best is not None and not figures[monitor] >= position.best[monitor]:
            return False
        position.best_epoch, position.best = epoch, figures
        save_model(self.model, self.folder.best)
        return True

    @torch.no_grad()
    def _validate(self) -> dict[str, float]:
        figures = self.recipe.validate(self.model.eval(), self.schedule.batch_size, self.device)
        self.model.train()
        return figures

    def _log(self, **record: Any) -> None:
        step = self.position.step
        self.folder.log(step=step, epoch=math.ceil(step / self.epoch_steps), **record)

    def _save(self) -> None:
        self.folder.save(self.model, self.optimizer, self.position)

    def _introduce(self) -> None:
        trained = sum(p.numel() for p in self.model.parameters() if p.requires_grad)
        dtype = str(compute_dtype(self.device)).removeprefix("torch.")
        for note in self.recipe.notes():
            self.display.say(note)
        self.display.say(
            f"Training {trained:,} weights on {self.device} in {dtype}, {self.display.kernels()}."
        )
        if self.position.step:
            self.display.say(f"Resuming at step {self.position.step} of {self.total_steps}.")

    def _report(self) -> None:
        position, files = self.position, [self.folder.last]
        columns = {f"last (step {position.step})": self._validate()}
        if position.best is not None:
            columns[f"best (epoch {position.best_epoch})"] = position.best
            files.append(self.folder.best)
        self.display.compare(columns | self.recipe.baselines())
        if position.skipped:
            self.display.say(f"Steps skipped for a loss or gradient that was not finite: {position.skipped}.")
        self.display.say(f"Weights: {', '.join(map(str, files))}")


def _optimizer(model: nn.Module, schedule: Schedule) -> torch.optim.Optimizer:
    groups: dict[tuple[float, float], list[nn.Parameter]] = {}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            rate = schedule.backbone_learning_rate if name.startswith("backbone.") else schedule.learning_rate
            decay = 0.0 if getattr(parameter, "_no_weight_decay", False) else schedule.weight_decay
            groups.setdefault((rate, decay), []).append(parameter)
    settings = [
        {"params": p, "initial_lr": rate, "weight_decay": decay} for (rate, decay), p in groups.items()
    ]
    return torch.optim.AdamW(settings, fused=True)
