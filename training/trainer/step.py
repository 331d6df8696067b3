"""One step, from batches on the device to new weights, with nothing read back to the host."""

import math
import time
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from fastcrop.training.recipe import Batch, Recipe
from fastcrop.training.runtime import processes
from fastcrop.training.runtime.devices import seed_generator
from fastcrop.training.speedups import Speedups
from fastcrop.training.trainer.batches import Work
from fastcrop.training.trainer.cuda_graph import GraphedStep
from fastcrop.training.trainer.learner import Learner

STEPS_WORTH_COMPILING = {"cpu": math.inf, "cuda": 1000}


class Objective(nn.Module):
    """A recipe's losses as a module, which is what DistributedDataParallel wraps."""

    def __init__(self, recipe: Recipe, model: nn.Module, batch_size: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.recipe, self.model, self.batch_size = recipe, model, batch_size
        self.bf16 = dtype == torch.bfloat16
        self.compiled: Callable[[Batch], Batch] | None = None

    def is_full(self, batch: Batch) -> bool:
        """An epoch's short last batch is not worth compiling for, and padding would sway batch norm."""
        return len(batch["random"]) == self.batch_size

    def forward(self, batch: Batch) -> Batch:
        return self.compiled(batch) if self.compiled and self.is_full(batch) else self.losses(batch)

    def losses(self, batch: Batch) -> Batch:
        # Inside what is compiled: around it, autocast would be applied to the backward pass as well.
        with torch.autocast(batch["random"].device.type, torch.bfloat16, enabled=self.bf16):
            return self.recipe.losses(self.model, batch)


class Step:
    def __init__(
        self,
        recipe: Recipe,
        learner: Learner,
        speedups: Speedups,
        dtype: torch.dtype,
        say: Callable[[str], None],
    ) -> None:
        self.learner, self.speedups, self._say = learner, speedups, say
        self.objective = Objective(recipe, learner.model, learner.schedule.batch_size, dtype)
        self._tried_compiling = False
        self.graphed: GraphedStep | None = None
        self._shared: DistributedDataParallel | None = None
        if processes.count() > 1:
            self._shared = DistributedDataParallel(self.objective)
            self._shared.broadcast_buffers = False  # only validation needs them to agree
            # A depthwise kernel's gradient differs in the stride of an axis of size 1, which means nothing.
            warnings.filterwarnings("ignore", "Grad strides do not match bucket view strides")
        elif learner.device.type == "cuda" and speedups.cuda_graph and speedups.fused_optimizer:
            self.graphed = GraphedStep(self.update, learner.device, say)

    def __call__(self, work: Work, number: int, rate_factor: float) -> Batch:
        """Returns the step's losses and its "gradient_norm", on the device."""
        learner, schedule = self.learner, self.learner.schedule
        seed_generator(learner.device, schedule.step_seed(number, processes.rank()))
        learner.set_step(number, rate_factor)
        full_passes = sum(map(self.objective.is_full, work.passes))
        if self.graphed is not None and full_passes == schedule.accumulation:
            return self.graphed(work.passes)
        return self.update(work.passes, weight=0.0 if work.idle else 1.0)

    def update(self, passes: list[Batch], weight: float = 1.0) -> Batch:
        self.learner.begin()
        results = [self._backward(batch, weight, exchange=batch is passes[-1]) for batch in passes]
        rows = torch.stack([loss.float() for losses in results for loss in losses.values()])
        sums = processes.total(weight * rows.view(len(passes), -1).sum(0))
        figures = dict(zip(results[0], sums, strict=True))
        return figures | {"gradient_norm": self.learner.update(figures["loss"])}

    def _backward(self, batch: Batch, weight: float, *, exchange: bool) -> Batch:
        context: AbstractContextManager = nullcontext()
        if self._shared is not None and not exchange:
            context = self._shared.no_sync()
        with context:
            losses = (self._shared or self.objective)(batch)
            # The processes' gradients are averaged, and their losses are parts of one sum.
            (weight * processes.count() * losses["loss"]).backward()
        return {name: loss.detach() for name, loss in losses.items()}

    def compile_if_worthwhile(self, work: Work, steps_left: int) -> float:
        """Returns the seconds that this took."""
        wanted = self.speedups.compile
        if wanted is None:
            wanted = steps_left >= STEPS_WORTH_COMPILING[self.learner.device.type]
        if not wanted or self._tried_compiling or not self.objective.is_full(work.passes[0]):
            return 0.0
        self._say("Compiling the step.")
        self._tried_compiling, started = True, time.perf_counter()
        self.objective.compiled = torch.compile(self.objective.losses, dynamic=False)
        self.learner.begin()
        try:  # each pass compiles on first use, so rehearse both here, where a failure loses nothing
            self._backward(work.passes[0], 1.0, exchange=False)
            self._say(f"Compiled in {time.perf_counter() - started:.1f} s.")
        except torch._dynamo.exc.TorchDynamoException as error:
            self.objective.compiled, reason = None, " ".join(str(error).partition("\n\n")[0].split())[:300]
            if self.speedups.compile:
                raise ValueError(f"the step cannot be compiled: {reason}") from error
            self._say(f"The step cannot be compiled, and runs as it is: {reason}")
        finally:
            self.learner.keep_buffers_if(torch.zeros((), dtype=torch.bool, device=self.learner.device))
        return time.perf_counter() - started
