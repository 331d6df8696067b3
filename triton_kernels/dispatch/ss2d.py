"""The Triton backend of `fastcrop.ss2d`: tuned kernels where they apply, or the portable ones."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fastcrop.triton_kernels.choice import planned
from fastcrop.triton_kernels.common import aligned
from fastcrop.triton_kernels.selective_scan.arguments import MANY_STATES
from fastcrop.triton_kernels.ss2d.arguments import Kept, Plan, Shape
from fastcrop.triton_kernels.ss2d.job import Job, shape_of
from fastcrop.triton_kernels.tuned import many_states
from fastcrop.triton_kernels.tuned.one_state import ss2d as one_state


def _tuned_plan(shape: Shape, dtype: torch.dtype, device: torch.device) -> Plan | None:
    if shape.N == 1:
        return one_state.plan_ss2d(shape, dtype, device)
    if shape.N in MANY_STATES:
        return many_states.plan_ss2d(shape, dtype, device)
    return None


@planned
def _job(x_shape: Sequence[int], R: int, N: int, dtype: torch.dtype, device: torch.device) -> Job:
    shape = shape_of(x_shape, R, N, dtype)
    return Job(shape, dtype, _tuned_plan(shape, dtype, device))


def _job_for(x: Tensor, parameters: Sequence[Tensor]) -> Job:
    return _job(x.shape, parameters[0].shape[2], parameters[2].shape[1], x.dtype, x.device)


def forward(
    x: Tensor, x_proj_weight: Tensor, parameters: Sequence[Tensor], training: bool, merge: bool
) -> tuple[Tensor, Kept]:
    return _job_for(x, parameters).forward(aligned(x), x_proj_weight, parameters, training, merge)


def backward(x: Tensor, x_proj_weight: Tensor, parameters: Sequence[Tensor], kept: Kept, dy: Tensor) -> list[Tensor]:
    kept = Kept(aligned(kept.projection), kept.matrix, kept.states)
    return _job_for(x, parameters).backward(aligned(x), x_proj_weight, parameters, kept, aligned(dy))
