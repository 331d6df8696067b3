"""What happens at each step of a run. All of it follows from the step's number, so resuming is exact."""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

_ORDER, _STEP, _AUGMENTATION = range(3)  # separate random streams
_CHOICES = {"optimizer": ("adamw", "adam", "muon"), "decay": ("step", "cosine", "plateau")}
_AT_LEAST_ONE = ("epochs", "batch_size", "accumulation", "validate_every")


@dataclass(frozen=True)
class Schedule:
    """The defaults are AesCrop's."""

    epochs: int = 50
    batch_size: int = 16  # in one pass of one process
    learning_rate: float = 1e-4
    backbone_learning_rate: float = 1e-5
    warmup_steps: int = 0
    decay_after: float = 0.8  # the share of the run after which "step" decay cuts the rates tenfold
    weight_decay: float = 1e-4
    max_gradient_norm: float = 0.1  # 0 leaves gradients unclipped
    seed: int = 0
    # Or "adam", which adds the weight decay to the gradient; or "muon" for the backbone's matrices.
    optimizer: str = "adamw"
    decay: str = "step"  # or "cosine", down to 0; or "plateau", tenfold whenever validation stalls
    patience: int = 5  # validations without progress that "plateau" lets pass
    average_decay: float = 0.0  # above 0, a moving average of the weights is what is validated and saved
    validate_every: int = 1  # epochs; the last is always validated
    accumulation: int = 1  # passes whose gradients add up to one step

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            least = int(name in _AT_LEAST_ONE)
            if name in _CHOICES:
                if value not in _CHOICES[name]:
                    raise ValueError(f"{name} must be one of {', '.join(_CHOICES[name])}, got {value!r}")
            elif not least <= value < 2**63:
                raise ValueError(f"{name} must be at least {least} and finite, got {value}")
        if self.average_decay >= 1:
            raise ValueError(f"average_decay must be below 1, got {self.average_decay}")

    def steps_per_epoch(self, examples: int, processes: int = 1) -> int:
        return math.ceil(examples / (self.batch_size * self.accumulation * processes))

    def batch(self, step: int, examples: int, processes: int = 1) -> Tensor:
        """The examples of a step, counted from 0. Each epoch visits every example once."""
        epoch, position = divmod(step, self.steps_per_epoch(examples, processes))
        order = _shuffled(examples, self._seed(_ORDER, epoch))
        size = min(examples, self.batch_size * self.accumulation * processes)
        return order[position * size : (position + 1) * size].clone()

    def random(self, step: int, examples: int, draws: int) -> Tensor:
        """Numbers for the augmentation of a step's examples, however these are then shared out."""
        generator = torch.Generator().manual_seed(self._seed(_AUGMENTATION, step))
        return torch.rand(examples, draws, generator=generator)

    def step_seed(self, step: int, rank: int = 0) -> int:
        """For dropout, so that a checkpoint needs no generator's state."""
        return self._seed(_STEP, step) + rank

    def rate_factor(self, step: int, total_steps: int, plateaus: int = 0) -> float:
        warmup = min(1, (step + 1) / (self.warmup_steps + 1))
        if self.decay == "cosine":
            return warmup * (1 + math.cos(math.pi * step / total_steps)) / 2
        if self.decay == "plateau":
            return warmup * 0.1**plateaus
        return warmup * (1.0 if step < round(self.decay_after * total_steps) else 0.1)

    def average_weight(self, step: int) -> float:
        """The share of a step's weights in the average: larger at first, so that the start is forgotten."""
        return 1 - min(self.average_decay, (step + 1) / (step + 10))

    def _seed(self, stream: int, count: int) -> int:
        return int(np.random.SeedSequence([self.seed, stream, count]).generate_state(1)[0])


@lru_cache(2)  # prefetching crosses into the next epoch
def _shuffled(examples: int, seed: int) -> Tensor:
    return torch.randperm(examples, generator=torch.Generator().manual_seed(seed))
