"""From a split to each step's tensors on the device, prepared ahead of time."""

import time
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass

import torch
from torch import Tensor

from fastcrop.training.recipe import Batch, Split
from fastcrop.training.runtime import processes
from fastcrop.training.runtime.devices import current
from fastcrop.training.runtime.threads import map_ahead
from fastcrop.training.schedule import Schedule
from fastcrop.training.speedups import Speedups

_AHEAD = 3


@dataclass
class StepBatch:
    """One step, as one process sees it."""

    indices: Tensor  # the examples of all the processes
    passes: list[Batch]  # this process's
    idle: bool  # no example was left for this process: its pass is a stand-in, and counts for nothing
    waited: float = 0.0  # seconds for which the device had nothing to do


@dataclass
class Batches:
    data: Split
    schedule: Schedule
    draws: int
    device: torch.device
    speedups: Speedups

    @property
    def _prefetches(self) -> bool:
        return self.device.type == "cuda" if self.speedups.prefetch is None else self.speedups.prefetch

    def of(self, steps: range) -> Generator[StepBatch]:
        stream = torch.cuda.Stream(self.device) if self.device.type == "cuda" else None
        if self._prefetches:
            prepared = map_ahead(self._prepare, steps, threads=_AHEAD, ahead=_AHEAD)
        else:
            prepared = (self._prepare(step) for step in steps)
        with closing(prepared):
            asked = time.perf_counter()
            for step_batch in prepared:
                # The host runs ahead of a GPU, so its waiting costs nothing while the GPU is still busy.
                if stream is None or torch.cuda.current_stream(self.device).query():
                    step_batch.waited = time.perf_counter() - asked
                if stream is not None:
                    step_batch.passes = [self._upload(batch, stream) for batch in step_batch.passes]
                yield step_batch
                asked = time.perf_counter()

    def _prepare(self, step: int) -> StepBatch:
        indices = self.schedule.batch(step, len(self.data), processes.count())
        own = processes.own_share(torch.arange(len(indices)))
        # Every process must report the same losses, so one with no example borrows the first.
        passes = list(self._passes(step, indices, own if len(own) else own.new_zeros(1)))
        if self.device.type == "cuda" and self._prefetches:
            with current(self.device):
                passes = [{name: tensor.pin_memory() for name, tensor in batch.items()} for batch in passes]
        return StepBatch(indices, passes, idle=not len(own))

    def _passes(self, step: int, indices: Tensor, own: Tensor) -> Iterator[Batch]:
        random = self.schedule.random(step, len(indices), self.draws)
        totals = {name: counts[indices].sum(0).clamp(min=1) for name, counts in self.data.counts.items()}
        totals["examples"] = torch.tensor(len(indices))
        for rows in own.split(self.schedule.batch_size):
            yield (
                self.data.batch(indices[rows], cached=self.speedups.cache) | totals | {"random": random[rows]}
            )

    def _upload(self, batch: Batch, stream: torch.cuda.Stream) -> Batch:
        """On a stream of its own, so that the copy overlaps the step before."""
        with torch.cuda.stream(stream):
            batch = {name: tensor.to(self.device, non_blocking=True) for name, tensor in batch.items()}
        consumer = torch.cuda.current_stream(self.device)
        consumer.wait_stream(stream)
        for tensor in batch.values():
            tensor.record_stream(consumer)  # or its memory could go to a later upload while still in use
        return batch
