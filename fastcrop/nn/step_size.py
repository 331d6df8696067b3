"""Mamba's initial values for the projection that gives the step size."""

import math

import torch
from torch import Tensor


@torch.no_grad()
def initialise_step_size(
    weight: Tensor, bias: Tensor, dt_min: float, dt_max: float, dt_init: str, dt_scale: float, floor: float
) -> None:
    """The weight keeps its input's variance, and softplus(bias) is log-uniform from `dt_min` to `dt_max`."""
    if dt_init not in ("random", "constant"):
        raise ValueError(f"dt_init must be 'random' or 'constant', got {dt_init!r}")
    if not 0 < dt_min <= dt_max:
        raise ValueError(f"dt_min and dt_max must satisfy 0 < dt_min <= dt_max, got {dt_min} and {dt_max}")
    bound = dt_scale / math.sqrt(weight.shape[-1])
    if dt_init == "random":
        weight.uniform_(-bound, bound)
    else:
        weight.fill_(bound)
    step = torch.empty_like(bias).uniform_(math.log(dt_min), math.log(dt_max)).exp().clamp(min=floor)
    bias.copy_(step + torch.log(-torch.expm1(-step)))  # the inverse of softplus
