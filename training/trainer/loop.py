"""The training loop that every recipe shares."""

import math
import time
from collections.abc import Generator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from fastcrop.training.evaluation.predictions import first_not_finite, predict
from fastcrop.training.evaluation.tables import show
from fastcrop.training.recipe import Batch, Figures, Recipe
from fastcrop.training.runtime import processes
from fastcrop.training.runtime.devices import choose_device, compute_dtype
from fastcrop.training.runtime.extras import import_extra
from fastcrop.training.runtime.interrupts import deferred_interrupts
from fastcrop.training.schedule import Schedule
from fastcrop.training.speedups import Speedups
from fastcrop.training.trainer.batches import Batches
from fastcrop.training.trainer.display import Display, Throughput
from fastcrop.training.trainer.learner import Learner, saved_buffers
from fastcrop.training.trainer.log import RunLog
from fastcrop.training.trainer.options import RunOptions
from fastcrop.training.trainer.run_folder import RunFolder
from fastcrop.training.trainer.step import Step
from fastcrop.training.weights import save_model

SAVE_EVERY_SECONDS = 60.0
MAX_SKIPS_IN_A_ROW = 20
SKIPS_THAT_BLAME_THE_WEIGHTS = 2  # in a row; one may be its batch's fault
READ_EVERY_STEPS = {"cpu": 1, "cuda": 16}  # reading metrics back makes a GPU wait
PICTURES = 8


class Outcome(NamedTuple):
    """A step that has been queued on the device, and may not have run yet."""

    step: int
    indices: Tensor
    metrics: Batch
    learning_rate: float
    waited: float  # seconds without data
    compiling: float  # seconds


class Trainer:
    """Starts the run in `out`, or takes it up where its checkpoint left off."""

    def __init__(
        self,
        recipe: Recipe,
        schedule: Schedule,
        out: str | Path,
        device: str | None = None,
        speedups: Speedups = Speedups(),  # noqa: B008
    ) -> None:
        import_extra("tensorboard")  # now, not after reading the whole dataset
        self.recipe, self.schedule, self.speedups = recipe, schedule, speedups
        self.device = choose_device(device)
        processes.join(self.device)
        self._writes = processes.rank() == 0
        dtype = compute_dtype(self.device) if speedups.bf16 else torch.float32
        self.display = Display(self.device, dtype, quiet=not self._writes)

        torch.manual_seed(schedule.seed)
        self.model = recipe.build_model().to(self.device).train()
        self.learner = Learner(self.model, schedule, fused=speedups.fused_optimizer)
        options = RunOptions(recipe, self.model, schedule, processes.count())
        for record in processes.gather(options.record):
            if changes := options.differences(record):
                raise ValueError(f"the processes were given different runs ({changes[0]})")
        self.folder = RunFolder(Path(out), options)
        checkpoint = processes.from_first(self.folder.read)
        self.position = checkpoint.position
        if checkpoint.state:
            self.learner.restore(checkpoint.state, self.folder.checkpoint)
        self.step = Step(recipe, self.learner, speedups, dtype, self.display.say)

        self.display.say("Reading the data.")
        self.data, self.validation = recipe.load("train"), recipe.load("val")
        if not len(self.data) or not len(self.validation):
            raise ValueError(f"{recipe.root} needs examples both to train on and to validate on")
        self.baselines = recipe.baselines(self.validation)
        self.epoch_steps = schedule.steps_per_epoch(len(self.data), processes.count())
        self.total_steps = schedule.epochs * self.epoch_steps

    def run(self, max_steps: int | None = None) -> int | None:
        """Train to the end, or until the run has `max_steps` steps; returns the signal that cut it short.

        Stopping early leaves the schedule as it is, so a later call carries on with the same run.
        """
        if max_steps is not None and max_steps < 1:
            raise ValueError(f"max_steps must be at least 1, got {max_steps}")
        position, end = self.position, min(self.total_steps, max_steps or self.total_steps)
        with ExitStack() as stack:
            processes.from_first(lambda: stack.enter_context(self.folder.locked()))
            self._log = stack.enter_context(closing(RunLog(self.folder, position.step + 1)))
            self._introduce()
            # torchrun passes on a signal that its processes may have had already.
            signals = stack.enter_context(deferred_interrupts(every_one=processes.count() > 1))
            with self.display.progress(position.step, end):
                self._train(end, signals)
            if position.step:
                self._save()
        (signal,) = processes.largest(max(signals, default=0))
        if not signal:
            self._report()
        if position.step < self.total_steps:
            self.display.say(f"Saved at step {position.step} of {self.total_steps}; run again to carry on.")
        return signal or None

    def steps(self, end: int) -> Generator[Outcome]:
        """The bare steps up to `end`, from files to optimiser: nothing is read back, validated or saved."""
        position, schedule = self.position, self.schedule
        batches = Batches(self.data, schedule, self.recipe.draws, self.device, self.speedups)
        with closing(batches.of(range(position.step, end))) as prepared:
            for step_batch in prepared:
                factor = schedule.rate_factor(position.step, self.total_steps, position.plateaus)
                compiling = self.step.compile_if_worthwhile(step_batch, end - position.step)
                metrics, rate = self.step(step_batch, position.step, factor), factor * schedule.learning_rate
                position.step += 1
                yield Outcome(position.step, step_batch.indices, metrics, rate, step_batch.waited, compiling)

    def _train(self, end: int, signals: list[int]) -> None:
        unread: list[Outcome] = []
        saved_at = read_at = time.perf_counter()
        with closing(self.steps(end)) as outcomes:
            for outcome in outcomes:
                self._log.write_steps()  # now that a GPU has a step to get on with
                unread.append(outcome)
                overdue = time.perf_counter() - saved_at >= SAVE_EVERY_SECONDS
                stop, save = processes.largest(len(signals), int(overdue))
                epoch_ends = outcome.step % self.epoch_steps == 0
                enough = len(unread) == READ_EVERY_STEPS[self.device.type]
                if not (enough or epoch_ends or save or stop or outcome.step == end):
                    continue
                self._read(unread, read_at)
                # A new best is saved with its checkpoint, so that the two always agree.
                if (epoch_ends and self._finish_epoch()) or save:
                    self._save()
                    saved_at = time.perf_counter()
                if stop:
                    break
                unread, read_at = [], time.perf_counter()

    def _read(self, outcomes: list[Outcome], since: float) -> None:
        values = torch.stack([metric for outcome in outcomes for metric in outcome.metrics.values()])
        rows = values.view(len(outcomes), -1).tolist()
        seconds = time.perf_counter() - since - sum(o.compiling for o in outcomes)
        throughput = Throughput(
            sum(len(o.indices) for o in outcomes), seconds, sum(o.waited for o in outcomes)
        )
        losses = []
        for outcome, row in zip(outcomes, rows, strict=True):
            metrics = dict(zip(outcome.metrics, row, strict=True))
            finite = math.isfinite(metrics["loss"] + metrics["gradient_norm"])
            if finite:
                losses.append(metrics["loss"])
                self.position.skipped_in_a_row = 0
            else:
                self._skip(outcome)
            metrics |= {"learning_rate": outcome.learning_rate, "skipped": not finite}
            if self._writes:
                epoch = math.ceil(outcome.step / self.epoch_steps)
                self._log.step(outcome.step, epoch, metrics, throughput.metrics())
        self.display.advance(len(outcomes), losses, throughput)

    def _skip(self, outcome: Outcome) -> None:
        self.position.skipped += 1
        self.position.skipped_in_a_row += 1
        names = ", ".join(repr(self.data.names[index]) for index in outcome.indices.tolist())
        fault = f"the loss or gradient of step {outcome.step} is not finite ({names})"
        if self.position.skipped_in_a_row >= MAX_SKIPS_IN_A_ROW:
            raise ValueError(f"stopped after {MAX_SKIPS_IN_A_ROW} bad steps in a row: {fault}")
        self.display.say(f"Skipped: {fault}.")

    def _finish_epoch(self) -> bool:
        """Validate, if it is due; returns whether this is the best epoch so far."""
        position, schedule = self.position, self.schedule
        epoch = position.step // self.epoch_steps
        if epoch % schedule.validate_every and epoch < schedule.epochs:
            self.display.epoch(epoch, schedule.epochs)
            return False
        metrics, predictions = self._validate()
        monitor = self.recipe.monitor
        beside = "".join(
            f" ({name} {show(row[monitor])})" for name, row in self.baselines.items() if monitor in row
        )
        self.display.epoch(epoch, schedule.epochs, f"  validation {monitor} {show(metrics[monitor])}{beside}")
        if schedule.decay == "plateau":
            position.watch_for_plateau(self._score(metrics), schedule.patience)
        usable = self._fault(metrics, predictions) is None
        improved = usable and (position.best is None or self._score(metrics) >= self._score(position.best))
        if improved:
            position.best_epoch, position.best = epoch, metrics
        if self._writes:
            shown = torch.arange(min(PICTURES, len(self.validation)))
            pictures = self.recipe.pictures(
                {k: v[shown] for k, v in predictions.items()}, self.validation.batch(shown)
            )
            self._log.validation(position.step, epoch, metrics, self.baselines, pictures)
            if improved:
                save_model(self.learner.result, self.folder.best)
        return improved

    def _score(self, metrics: Figures) -> float:
        """The monitored metric, turned so that higher is better."""
        metric = metrics[self.recipe.monitor]
        if math.isnan(metric):
            return -math.inf
        return -metric if self.recipe.lower_is_better else metric

    def _fault(self, metrics: Figures, predictions: Batch) -> str | None:
        """Why the weights are of no use, if they have diverged."""
        if (skipped := self.position.skipped_in_a_row) >= SKIPS_THAT_BLAME_THE_WEIGHTS:
            return f"the loss or gradient of the last {skipped} steps was not finite"
        if (name := first_not_finite(predictions, self.validation)) is not None:
            return f"the answer for {name!r} is not finite"
        monitor = self.recipe.monitor
        return None if math.isfinite(metrics[monitor]) else f"the validation {monitor} is not finite"

    def _validate(self) -> tuple[Figures, Batch]:
        model, batch_size = self.learner.result, self.schedule.batch_size
        processes.copy_from_first(saved_buffers(model))  # its running statistics are the ones saved
        predictions = predict(self.recipe, model, self.validation, batch_size, bf16=self.speedups.bf16)
        return processes.from_first(lambda: self.recipe.figures(predictions, self.validation)), predictions

    def _save(self) -> None:
        if self._writes:
            self._log.write_steps()
            self.folder.save(self.position, self.learner.state(), self.learner.result)
            self._log.flush()

    def _introduce(self) -> None:
        say, trained = self.display.say, sum(parameter.numel() for parameter in self.learner.parameters)
        say(f"{len(self.data):,} photographs to train on and {len(self.validation):,} to validate on.")
        for note in self.recipe.notes():
            say(note)
        dtype = str(self.display.dtype).removeprefix("torch.")
        others = f", in {processes.count()} processes" if processes.count() > 1 else ""
        say(f"Training {trained:,} weights on {self.device} in {dtype}{others}, {self.display.kernels()}.")
        if self.position.step:
            say(f"Resuming at step {self.position.step} of {self.total_steps}.")

    def _report(self) -> None:
        position, files = self.position, (self.folder.last, self.folder.best)
        metrics, predictions = self._validate()
        if fault := self._fault(metrics, predictions):
            best = (
                f"{self.folder.best} holds epoch {position.best_epoch}"
                if position.best
                else "No epoch was usable"
            )
            raise ValueError(
                f"the run has diverged: {fault}. {best}; try a lower learning rate, in another folder"
            )
        columns = {f"last (step {position.step})": metrics}
        if position.best is not None:
            columns[f"best (epoch {position.best_epoch})"] = position.best
        self.display.compare(columns | self.baselines)
        if position.skipped:
            self.display.say(f"Steps skipped for a loss or gradient that was not finite: {position.skipped}.")
        self.display.say(f"Weights: {', '.join(str(file) for file in files if file.exists())}")
