"""One step, from batches on the device to new weights, with nothing read back to the host."""

import math
import time
from collections.abc import Callable

import torch
from torch import nn

from fastcrop.training.recipe import Batch, Recipe
from fastcrop.training.runtime import processes
from fastcrop.training.runtime.devices import seed_generator
from fastcrop.training.speedups import Speedups
from fastcrop.training.trainer.batches import StepBatch
from fastcrop.training.trainer.cuda_graph import GraphedStep
from fastcrop.training.trainer.gradients import SharedGradients
from fastcrop.training.trainer.learner import Learner

STEPS_WORTH_COMPILING = {"cpu": math.inf, "cuda": 1000}


class Objective:
    """A recipe's losses, in the run's precision and perhaps compiled."""

    def __init__(self, recipe: Recipe, model: nn.Module, batch_size: int, dtype: torch.dtype) -> None:
        self.recipe, self.model, self.batch_size = recipe, model, batch_size
        self.bf16 = dtype == torch.bfloat16
        self.compiled: Callable[[Batch], Batch] | None = None

    def is_full(self, batch: Batch) -> bool:
        """An epoch's short last batch is not worth compiling for, and padding would sway batch norm."""
        return len(batch["random"]) == self.batch_size

    def __call__(self, batch: Batch) -> Batch:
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
        self._shared: SharedGradients | None = None
        if processes.count() > 1:
            processes.copy_from_first(learner.model.state_dict().values())
            self._shared = SharedGradients(learner.parameters)
        # The exchange stays outside the graphs, so each process decides by itself whether to replay.
        self.graphs: list[GraphedStep] = []
        if learner.device.type == "cuda" and speedups.cuda_graph and speedups.fused_optimizer:
            self.use_graphs()

    def use_graphs(self) -> None:
        parts: dict[str, Callable[[list[Batch]], Batch]]
        parts = {"forward and backward": self._differentiate, "the optimiser's step": self._optimise}
        whole = {"the step": self.update} if self._shared is None else parts
        self.graphs = [GraphedStep(run, name, self.learner.device, self._say) for name, run in whole.items()]

    def __call__(self, step_batch: StepBatch, number: int, rate_factor: float) -> Batch:
        """Returns the step's losses and its "gradient_norm", on the device."""
        learner, schedule = self.learner, self.learner.schedule
        seed_generator(learner.device, schedule.step_seed(number, processes.rank()))
        learner.set_step(number, rate_factor)
        full_passes = sum(map(self.objective.is_full, step_batch.passes))
        if not self.graphs or full_passes < schedule.accumulation or step_batch.idle:
            return self.update(step_batch.passes, weight=0.0 if step_batch.idle else 1.0)
        metrics = self.graphs[0](step_batch.passes)
        return metrics if self._shared is None else self.graphs[1]([self._shared.add_up(metrics)])

    def update(self, passes: list[Batch], weight: float = 1.0) -> Batch:
        losses = self._differentiate(passes, weight)
        return self._optimise([losses if self._shared is None else self._shared.add_up(losses)])

    def _differentiate(self, passes: list[Batch], weight: float = 1.0) -> Batch:
        """Leaves this process's part of the step's gradients, and returns its part of the losses."""
        self.learner.remember_buffers()
        if self._shared is None:
            self.learner.model.zero_grad()
        else:
            self._shared.clear()
        results = []
        for batch in passes:
            losses = self.objective(batch)
            (weight * losses["loss"]).backward()
            results += [loss.detach().float() for loss in losses.values()]
        return dict(zip(losses, weight * torch.stack(results).view(len(passes), -1).sum(0), strict=True))

    def _optimise(self, totals: list[Batch]) -> Batch:
        (losses,) = totals
        return losses | {"gradient_norm": self.learner.update(losses["loss"])}

    def compile_if_worthwhile(self, step_batch: StepBatch, steps_left: int) -> float:
        """Returns the seconds that this took."""
        wanted = self.speedups.compile
        if wanted is None:
            wanted = steps_left >= STEPS_WORTH_COMPILING[self.learner.device.type]
        if not wanted or self._tried_compiling or not self.objective.is_full(step_batch.passes[0]):
            return 0.0
        self._say("Compiling the step.")
        self._tried_compiling, started = True, time.perf_counter()
        self.objective.compiled = torch.compile(self.objective.losses, dynamic=False)
        try:  # each pass compiles on first use, so rehearse both here, where a failure loses nothing
            self._differentiate(step_batch.passes[:1])
            self._say(f"Compiled in {time.perf_counter() - started:.1f} s.")
        except torch._dynamo.exc.TorchDynamoException as error:
            self.objective.compiled, reason = None, " ".join(str(error).partition("\n\n")[0].split())[:300]
            if self.speedups.compile:
                raise ValueError(f"the step cannot be compiled: {reason}") from error
            self._say(f"The step cannot be compiled, and runs as it is: {reason}")
        finally:
            self.learner.keep_buffers_if(torch.zeros((), dtype=torch.bool, device=self.learner.device))
        return time.perf_counter() - started
