"""`selective_scan` on the many-state kernels."""

from functools import cached_property, partial
from typing import NamedTuple

import torch
from torch import Tensor

from fastcrop.triton_kernels.choice import Family
from fastcrop.triton_kernels.selective_scan.arguments import Given, Scan
from fastcrop.triton_kernels.selective_scan.portable import Portable
from fastcrop.triton_kernels.selective_scan.shape import Shape
from fastcrop.triton_kernels.selective_scan.sums import Gradients
from fastcrop.triton_kernels.selective_scan.trial import try_scan
from fastcrop.triton_kernels.tuned.many_states.launch import (
    Passes,
    choose_registers,
    choose_segments,
    choose_tuned,
)
from fastcrop.triton_kernels.tuned.many_states.layouts import CHANNELS
from fastcrop.triton_kernels.tuned.many_states.place import Options


class Variant(NamedTuple):
    N: int
    dtype: torch.dtype
    y_dtype: torch.dtype
    softplus: bool
    has_D: bool
    has_bias: bool
    gated: bool
    align: int
    split: bool
    registers: int


class ScanPlan:
    def __init__(self, shape: Shape, variant: Variant, segments: int) -> None:
        exact = shape.dtype == torch.float32
        self._shape, self._plane = shape, shape.plane
        self._passes = Passes(
            shape.batch,
            shape.groups,
            shape.dim // shape.groups,
            shape.L,
            segments=segments,
            geometry=shape.kernel_strides(variant.align),
            options=Options(shape.N, exact, shape.softplus, shape.gated, variant.align),
            registers=variant.registers,
        )
        self._gradients = Gradients(shape, self._passes.blocks, self._passes.parameter_parts)

    @cached_property
    def _portable(self) -> Portable:
        return Portable(self._shape)

    def forward(self, scan: Scan, y: Tensor, last_state: Tensor, checkpoints: Tensor) -> None:
        plane = self._plane // self._shape.N if checkpoints.numel() > self._plane else 0
        self._passes.forward(scan, y, last_state, checkpoints, plane)

    def backward(self, scan: Scan, dy: Tensor, d_last_state: Tensor | None, checkpoints: Tensor) -> Scan:
        if checkpoints.numel() == self._plane:  # forward did not know that backward would follow
            return self._portable.backward(scan, dy, d_last_state, checkpoints)
        partials, primed = self._gradients.allocate(scan), d_last_state is not None
        given = Given(dy, checkpoints if d_last_state is None else d_last_state)
        self._passes.backward(scan, given, checkpoints, self._plane // self._shape.N, partials, primed)
        return self._gradients.finish(scan, partials)


def _trial(variant: Variant, device: torch.device) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    plan = partial(ScanPlan, variant=variant, segments=3 if variant.split else 1)
    return try_scan(plan, variant, device, dim=2 * 37, length=84 if variant.align > 1 else 83)


_family = Family("selective_scan, N > 1", _trial)


def plan_scan(shape: Shape, device: torch.device) -> ScanPlan | None:
    N, width = shape.N, shape.dim // shape.groups
    row_strides = [strides[-1] for strides in shape.outer_strides if strides]
    if (CHANNELS.value + 1) * max(shape.L, shape.dim, *row_strides) >= 2**31:  # offsets are 32-bit
        return None
    segments = choose_segments(shape.batch * shape.groups, width, shape.L)
    registers = choose_registers(N, shape.dtype == torch.float32, shape.gated, 0)
    options = shape.dtype, shape.y_dtype, shape.softplus, shape.has_D, shape.has_bias, shape.gated
    variant = Variant(N, *options, min(shape.align, 4), segments > 1, registers)
    worthwhile = choose_tuned(False, N, min(width, CHANNELS.value))
    return ScanPlan(shape, variant, segments) if _family.runs(variant, device, worthwhile) else None
