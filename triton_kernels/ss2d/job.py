"""A whole `ss2d`: the projection and the sums, around one family's scan.

With a tuned family, forward is four launches (pack, project, scan, merge the directions) and so is backward
(scan, sum the projection's gradient, multiply it by x, finish).
"""

import math
from collections.abc import Mapping, Sequence
from functools import lru_cache

import torch
import torch.nn.functional as F
import triton
from torch import Tensor

from fastcrop.triton_kernels.common import ceil_div, disguise
from fastcrop.triton_kernels.launcher import Launch
from fastcrop.triton_kernels.ss2d.arguments import (
    Inputs,
    Kept,
    Plan,
    Shape,
    kept_states,
    output_dtype,
    padded_width,
)
from fastcrop.triton_kernels.ss2d.portable import Portable
from fastcrop.triton_kernels.ss2d.sums import CHUNK, ss2d_finish, ss2d_pack, ss2d_sum


class Job:
    """A whole `ss2d` of one shape, on the tuned plan if there is one."""

    def __init__(self, shape: Shape, dtype: torch.dtype, tuned: Plan | None) -> None:
        batch, H, W, D, R, N, P = self.shape = shape
        self.dtype, self.tuned, self.portable = dtype, tuned, Portable(shape, dtype)
        self.states, self.pixels = kept_states(shape, dtype), batch * H * W
        self.planes_dtype, unit = output_dtype(dtype), math.gcd(D, 8)
        self.pack = Launch(
            ss2d_pack,
            (ceil_div(P * D, CHUNK.value), 4),
            used=(R + 2 * N) * D // unit,
            padded=P * D // unit,
            UNIT=unit,
        )
        self.merge = _summing(4, self.pixels * D // unit, unit, unit)

    def forward(
        self, x: Tensor, x_proj_weight: Tensor, parameters: Sequence[Tensor], training: bool, merge: bool
    ) -> tuple[Tensor, Kept]:
        batch, H, W, D, _, _, P = self.shape
        matrix = x.new_empty((4 * P, D))
        self.pack(weight_ptr=x_proj_weight, matrix_ptr=matrix)
        inputs = Inputs(x, F.linear(x, matrix).view(batch, H, W, 4, P), *parameters)
        states = inputs.Ds.new_empty(self.states if training and self.tuned else 0)
        if self.tuned is None:
            y = self.portable.forward(inputs)
            return y if merge else y[None], Kept(inputs.projection, matrix, states)
        y = planes = x.new_empty((4, batch, H, W, D), dtype=self.planes_dtype)
        self.tuned.forward(inputs, planes, states)
        if merge:
            y = planes.new_empty((batch, H, W, D))
            self.merge(parts_ptr=planes, total_ptr=y)
        return y, Kept(inputs.projection, matrix, states)

    def backward(
        self, x: Tensor, x_proj_weight: Tensor, parameters: Sequence[Tensor], kept: Kept, dy: Tensor
    ) -> list[Tensor]:
        inputs, (_, _, _, D, R, N, P) = Inputs(x, kept.projection, *parameters), self.shape
        if self.tuned and kept.states.numel():
            planes, parts, *sums = self.tuned.backward(inputs, dy, kept.states)
        else:
            planes, parts, *sums = self.portable.backward(inputs, dy)
        d_projection = x.new_empty((self.pixels, 4 * P))
        _summing(parts.shape[0], self.pixels * 4, P, R + 2 * N)(parts_ptr=parts, total_ptr=d_projection)
        del parts  # lowers the peak
        partials = planes, torch.mm(d_projection.T, x.view(-1, D)), *sums
        gradients = tuple(map(torch.empty_like, (x, x_proj_weight, *parameters)))
        _finishing(self.shape, self.dtype, planes.shape[0], *[partial.shape[0] for partial in sums])(
            partials=partials,
            gradients=gradients,
            d_projection_ptr=d_projection,
            matrix_ptr=kept.matrix,
        )
        return list(gradients)


@lru_cache(1024)
def _summing(parts: int, rows: int, width: int, used: int) -> Launch:
    block_width = triton.next_power_of_2(width)
    block_rows = max(1, 4096 // block_width)
    sizes = {
        "PARTS": parts,
        "WIDTH": width,
        "USED": used,
        "BLOCK_ROWS": block_rows,
        "BLOCK_WIDTH": block_width,
    }
    return Launch(ss2d_sum, (ceil_div(rows, block_rows),), rows=rows, **sizes)


@lru_cache(1024)
def _finishing(shape: Shape, dtype: torch.dtype, planes: int, *parts: int) -> Launch:
    batch, H, W, D, R, N, P = shape
    block_pixels, block = 64 if dtype == torch.float32 else 128, 32 if D % 64 else 64
    tiles = ceil_div(batch * H * W, block_pixels) * ceil_div(D, block)
    chunks = sum(ceil_div(4 * D * each, CHUNK.value) for each in (R + 2 * N, R, 1, N, 1))
    return Launch(
        ss2d_finish,
        (chunks + tiles,),
        parts=tuple(map(disguise, parts)),
        pixels=batch * H * W,
        CHUNKS=chunks,
        PLANES=planes,
        D=D,
        R=R,
        N=N,
        P=P,
        BLOCK_PIXELS=block_pixels,
        BLOCK_D=block,
    )


def shape_of(x_shape: Sequence[int], R: int, N: int, dtype: torch.dtype) -> Shape:
    return Shape._make((*x_shape, R, N, padded_width(R + 2 * N, dtype)))


def run_plan(plan: Plan, arguments: Mapping[str, Tensor], dy: Tensor) -> dict[str, Tensor]:
    """The output and each gradient by name, from one tuned plan and without autograd: for self-checks."""
    x, x_proj_weight, *parameters = arguments.values()
    job = Job(shape_of(x.shape, parameters[0].shape[2], parameters[2].shape[1], x.dtype), x.dtype, plan)
    y, kept = job.forward(x, x_proj_weight, parameters, training=True, merge=True)
    gradients = job.backward(x, x_proj_weight, parameters, kept, dy.to(y))
    return {"output": y, **dict(zip(arguments, gradients, strict=True))}
