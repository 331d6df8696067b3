"""The Triton backend of `fastcrop.ss2d`: tuned kernels where they apply, or the portable ones."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fastcrop.triton_kernels.choice import planned
from fastcrop.triton_kernels.common import aligned
from fastcrop.triton_kernels.dispatch.families import tuned_family
from fastcrop.triton_kernels.ss2d.arguments import Kept
from fastcrop.triton_kernels.ss2d.job import Job, shape_of


@planned
def _job(x_shape: Sequence[int], R: int, N: int, dtype: torch.dtype, device: torch.device) -> Job:
    shape = shape_of(x_shape, R, N, dtype)
    family = tuned_family(N)
    return Job(shape, dtype, family.plan_ss2d(shape, dtype, device) if family else None)


def _job_for(x: Tensor, parameters: Sequence[Tensor]) -> Job:
    return _job(x.shape, parameters[0].shape[2], parameters[2].shape[1], x.dtype, x.device)


def forward(
    x: Tensor, x_proj_weight: Tensor, parameters: Sequence[Tensor], training: bool, merge: bool
) -> tuple[Tensor, Kept]:
    return _job_for(x, parameters).forward(aligned(x), x_proj_weight, parameters, training, merge)


def backward(
    x: Tensor, x_proj_weight: Tensor, parameters: Sequence[Tensor], kept: Kept, dy: Tensor
) -> list[Tensor]:
    kept = Kept(aligned(kept.projection), kept.matrix, kept.states)
    return _job_for(x, parameters).backward(aligned(x), x_proj_weight, parameters, kept, aligned(dy))
