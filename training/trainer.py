"""The training loop that every recipe shares."""

import math
import time
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fastcrop.training.devices import choose_device, compute_dtype, mixed_precision
from fastcrop.training.display import Display, show
from fastcrop.training.evaluation import evaluate
from fastcrop.training.interrupts import deferred_interrupts
from fastcrop.training.options import RunOptions
from fastcrop.training.recipe import Recipe
from fastcrop.training.run_folder import RunFolder
from fastcrop.training.schedule import Schedule
from fastcrop.training.weights import save_model

SAVE_EVERY_SECONDS = 60.0
MAX_SKIPS_IN_A_ROW = 20


class Trainer:
    """Starts the run in `out`, or takes it up where its checkpoint left off."""

    def __init__(
        self, recipe: Recipe, schedule: Schedule, out: str | Path, device: str | None = None
    ) -> None:
        self.recipe, self.schedule, self.device = recipe, schedule, choose_device(device)
        self.display = Display(self.device)
        torch.manual_seed(schedule.seed)
        self.model = recipe.build_model().to(self.device).train()
        self.folder = RunFolder(Path(out), RunOptions(recipe, self.model, schedule, 1))
        self.optimizer = _optimizer(self.model, schedule)
        self.position = self.folder.resume(self.model, self.optimizer)
        self.display.say("Reading the data.")
        self.data, self.validation = recipe.load("train"), recipe.load("val")
        self.examples = len(self.data)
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
        batch = self.data.batch(indices)
        batch |= {name: counts[indices].sum(0).clamp(min=1) for name, counts in self.data.counts.items()}
        batch["examples"] = torch.tensor(len(indices))
        batch["random"] = self.schedule.random(step, len(indices), self.recipe.draws)
        with mixed_precision(self.device):
            losses = self.recipe.losses(self.model, {k: v.to(self.device) for k, v in batch.items()})
        losses["loss"].backward()
        norm = nn.utils.clip_grad_norm_(self.model.parameters(), self.schedule.max_gradient_norm or math.inf)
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
        names = ", ".join(self.data.names[index] for index in indices.tolist())
        fault = f"the loss or gradient of step {self.position.step + 1} is not finite ({names})"
        if self._skips_in_a_row >= MAX_SKIPS_IN_A_ROW:
            raise ValueError(f"stopped after {MAX_SKIPS_IN_A_ROW} bad steps in a row: {fault}")
        self.display.say(f"Skipped: {fault}.")

    def _finish_epoch(self) -> bool:
        """Validate; returns whether this is the best epoch so far."""
        position, monitor = self.position, self.recipe.monitor
        epoch, figures = position.step // self.epoch_steps, self._validate()
        baselines = self.recipe.baselines(self.validation)
        self._log(validation=figures, baselines=baselines)
        beside = "".join(f" ({name} {show(values[monitor])})" for name, values in baselines.items())
        self.display.epoch(epoch, self.schedule.epochs, f"{monitor} {show(figures[monitor])}{beside}")
        sign = -1 if self.recipe.lower_is_better else 1
        if position.best is not None and not sign * figures[monitor] >= sign * position.best[monitor]:
            return False
        position.best_epoch, position.best = epoch, figures
        save_model(self.model, self.folder.best)
        return True

    def _validate(self) -> dict[str, float]:
        return evaluate(self.recipe, self.model, self.validation, self.schedule.batch_size)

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
        self.display.compare(columns | self.recipe.baselines(self.validation))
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
