"""What happens at each step of a run. All of it follows from the step's number, so resuming is exact."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

_ORDER, _STEP = range(2)  # separate random streams


@dataclass(frozen=True)
class Schedule:
    """AdamW's settings; the defaults are AesCrop's."""

    epochs: int = 50
    batch_size: int = 16
    learning_rate: float = 1e-4
    backbone_learning_rate: float = 1e-5
    warmup_steps: int = 0
    decay_after: float = 0.8  # the share of the run after which the rates fall tenfold
    weight_decay: float = 1e-4
    max_gradient_norm: float = 0.1
    seed: int = 0

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            least = 1 if name in ("epochs", "batch_size") else 0
            if not least <= value < 2**63:
                raise ValueError(f"{name} must be at least {least} and finite, got {value}")

    def steps_per_epoch(self, examples: int) -> int:
        return math.ceil(examples / self.batch_size)

    def batch(self, step: int, examples: int) -> Tensor:
        """The examples of a step, counted from 0. Each epoch visits every example once."""
        epoch, position = divmod(step, self.steps_per_epoch(examples))
        generator = torch.Generator().manual_seed(self._seed(_ORDER, epoch))
        order = torch.randperm(examples, generator=generator)
        return order[position * self.batch_size : (position + 1) * self.batch_size]

    def step_seed(self, step: int) -> int:
        return self._seed(_STEP, step)

    def rate_factor(self, step: int, total_steps: int) -> float:
        warmup = min(1, (step + 1) / (self.warmup_steps + 1))
        return warmup * (1.0 if step < round(self.decay_after * total_steps) else 0.1)

    def _seed(self, stream: int, count: int) -> int:
        return int(np.random.SeedSequence([self.seed, stream, count]).generate_state(1)[0])
