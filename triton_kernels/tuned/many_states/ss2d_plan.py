"""`ss2d` on the many-state kernels."""

from typing import NamedTuple

import torch
import triton
from torch import Tensor

from fastcrop.reference.ss2d import ss2d as reference
from fastcrop.testing import exact_results, ss2d_inputs
from fastcrop.triton_kernels.choice import Family
from fastcrop.triton_kernels.common import disguise
from fastcrop.triton_kernels.selective_scan.arguments import Given
from fastcrop.triton_kernels.ss2d.arguments import Inputs, Shape, padded_width
from fastcrop.triton_kernels.ss2d.job import run_plan
from fastcrop.triton_kernels.tuned.many_states.launch import (
    Passes,
    choose_registers,
    choose_segments,
    choose_tuned,
)
from fastcrop.triton_kernels.tuned.many_states.layouts import CHANNELS, STEPS
from fastcrop.triton_kernels.tuned.many_states.place import Map, Options

_MOST_RANKS = 64  # as in the widest published VMamba; more would spill


class Variant(NamedTuple):
    N: int
    dtype: torch.dtype
    D: int
    R: int
    split: bool
    registers: int


def _ranks(R: int) -> int:
    return max(16, triton.next_power_of_2(R))


class SS2DPlan:
    def __init__(self, shape: Shape, variant: Variant, segments: int) -> None:
        batch, H, W, D, R, N, P = shape
        self._passes = Passes(
            batch,
            4,
            D,
            H * W,
            segments=segments,
            geometry=Map(disguise(H), disguise(W)),
            options=Options(N, variant.dtype == torch.float32, D=D, R=R, P=P, RANKS=_ranks(R)),
            registers=variant.registers,
        )
        parts = self._passes.parameter_parts
        self._maps = (4, batch, H, W, D), (self._passes.blocks, batch, H, W, 4, P)
        self._parameters = (parts, 4, D, R), (parts, 4, D), (parts, 4 * D, N), (parts, 4 * D)

    def forward(self, inputs: Inputs, planes: Tensor, states: Tensor) -> None:
        keep = states.numel() > 0
        self._passes.forward(inputs, planes, None, states if keep else inputs.Ds, int(keep))

    def backward(self, inputs: Inputs, dy: Tensor, states: Tensor) -> Inputs:
        grads = Inputs(*map(inputs.x.new_empty, self._maps), *map(states.new_empty, self._parameters))
        self._passes.backward(inputs, Given(dy, None), states, 1, grads)
        return grads


def _trial(variant: Variant, device: torch.device) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    sizes = 2, 5, 7, variant.D, variant.R, variant.N
    shape = Shape(*sizes, padded_width(variant.R + 2 * variant.N, variant.dtype))
    inputs = ss2d_inputs(*sizes, dtype=variant.dtype, device=device)
    dy = inputs["x"].flip(1)
    actual = run_plan(SS2DPlan(shape, variant, segments=3 if variant.split else 1), inputs, dy)
    return actual, exact_results(reference, inputs, dy)


_family = Family("ss2d, N > 1", _trial)


def plan_ss2d(shape: Shape, dtype: torch.dtype, device: torch.device) -> SS2DPlan | None:
    batch, H, W, D, R, N, P = shape
    padded = H * W + STEPS.value
    if R > _MOST_RANKS or padded * max(D, 4 * P, H) >= 2**31:  # positions and offsets are 32-bit
        return None
    segments = choose_segments(batch * 4, D, H * W)
    registers = choose_registers(N, dtype == torch.float32, False, _ranks(R))
    variant = Variant(N, dtype, D, R, segments > 1, registers)
    worthwhile = choose_tuned(True, N, min(D, CHANNELS.value))
    return SS2DPlan(shape, variant, segments) if _family.runs(variant, device, worthwhile) else None
