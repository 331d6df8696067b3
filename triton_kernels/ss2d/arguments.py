"""What `ss2d`'s families of kernels are given. It imports no Triton, so that the operator can read it."""

from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor


class Shape(NamedTuple):
    batch: int
    H: int
    W: int
    D: int
    R: int
    N: int
    P: int  # padded width of a pixel's projection in one direction


class Inputs(NamedTuple):
    """All are contiguous, x and the projection start on 16 bytes, and the parameters are fp32."""

    x: Any  # (batch, H, W, D)
    projection: Any  # (batch, H, W, 4, P) in x's dtype: the low-rank step, B, C and zeros
    dt_weight: Any
    dt_bias: Any
    A_logs: Any
    Ds: Any


class Kept(NamedTuple):
    """What forward keeps for backward."""

    projection: Tensor
    matrix: Tensor  # (4 P, D): x_proj_weight, padded and in x's dtype
    states: Tensor  # `kept_states` numbers in fp32, in an order of the family's own; or none


class Plan(Protocol):
    """One family's launches for one shape."""

    def forward(self, inputs: Inputs, planes: Tensor, states: Tensor) -> None:
        """Fills `planes`, (4, batch, H, W, D), with each direction's output, and `states` unless empty."""

    def backward(self, inputs: Inputs, dy: Tensor, states: Tensor) -> Inputs:
        """Each gradient as partial sums, along a new first dimension. The padding may hold anything."""


def padded_width(width: int, dtype: torch.dtype) -> int:
    """Rounds up to 16 bytes, as tensor cores and vector loads need."""
    unit = 16 // dtype.itemsize
    return (width + unit - 1) // unit * unit


def output_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype == torch.float16 else dtype


def run_length(states: int, dtype: torch.dtype) -> int:
    """Steps between the states that a tuned forward pass keeps for backward."""
    return 8 if states == 1 and dtype == torch.float32 else 16


def kept_states(shape: Shape, dtype: torch.dtype) -> int:
    batch, H, W, D, _, N, _ = shape
    run = run_length(N, dtype)
    return batch * 4 * D * N * ((H * W + run - 1) // run)
