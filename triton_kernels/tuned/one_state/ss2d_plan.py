"""Choosing and launching SS2D's kernels for one state."""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from fastcrop.reference.ss2d import ss2d as reference
from fastcrop.testing import exact_results, ss2d_inputs
from fastcrop.triton_kernels.choice import Family, forced_kernels, gpu, tunable
from fastcrop.triton_kernels.common import ceil_div
from fastcrop.triton_kernels.launcher import Launch
from fastcrop.triton_kernels.ss2d.arguments import Inputs, Shape, padded_width, run_length
from fastcrop.triton_kernels.ss2d.job import run_plan
from fastcrop.triton_kernels.tuned.one_state.ss2d_kernels import (
    Sizes,
    one_state_ss2d_backward,
    one_state_ss2d_forward,
)
from fastcrop.triton_kernels.tuned.one_state.worthwhile import is_worthwhile

MOST_RANK = 64  # that fits 99 KiB of shared memory


class Variant(NamedTuple):
    dtype: torch.dtype
    D: int
    R: int
    channels: int  # in a block


class OneStateSS2D:
    def __init__(self, shape: Shape, variant: Variant, images: int) -> None:
        batch, H, W, D, R, _, P = shape
        blocks, groups = ceil_div(D, variant.channels), ceil_div(batch, images)
        sizes = Sizes(*map(tl.constexpr, (D, R, P, variant.channels, run_length(1, variant.dtype))))
        fixed = {
            "batch": batch,
            "H": H,
            "W": W,
            "images": images,
            "S": sizes,
            "num_warps": variant.channels // 16,
        }
        self._forward = Launch(one_state_ss2d_forward, (groups * 4 * blocks,), **fixed)
        self._backward = Launch(one_state_ss2d_backward, (groups * 4 * blocks,), **fixed)
        self._pixel_partials = (4, batch, H, W, D), (blocks, batch, H, W, 4, P)
        self._parameter_partials = (groups, 4, D, R), (groups, 4, D), (groups, 4 * D, 1), (groups, 4 * D)

    def forward(self, inputs: Inputs, planes: Tensor, states: Tensor) -> None:
        self._forward(inputs=inputs, planes_ptr=planes, states_ptr=states, keep=int(states.numel() > 0))

    def backward(self, inputs: Inputs, dy: Tensor, states: Tensor) -> Inputs:
        partials = Inputs(
            *map(inputs.x.new_empty, self._pixel_partials), *map(states.new_empty, self._parameter_partials)
        )
        self._backward(inputs=inputs, dy_ptr=dy, states_ptr=states, partials=partials)
        return partials


def _trial(variant: Variant, device: torch.device) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Three images in two programs, with a padded run and a strip that holds parts of two images."""
    dtype, D, R, _ = variant
    shape = Shape(3, 5, 13, D, R, 1, padded_width(R + 2, dtype))
    inputs = ss2d_inputs(*shape[:-1], dtype=dtype, device=device)
    inputs["A_logs"] -= 2  # so that states outlast a run
    dy = inputs["x"].flip(0, 3)
    return run_plan(OneStateSS2D(shape, variant, images=2), inputs, dy), exact_results(reference, inputs, dy)


_family = Family("ss2d, N = 1", _trial)


@tunable
def choose_channels(D: int, R: int, dtype: torch.dtype) -> list[int]:
    """Wider blocks share more of the work on the projection, and write fewer partial sums of it."""
    if dtype == torch.float32 and R > 48:  # for want of shared memory
        return [32]
    return [64, 32] if -D % 64 < 32 else [32, 64]


def _images_in_a_program(batch: int, runs: int, blocks: int) -> int:
    """Small maps share a program's parameters, partial sums and last strip, while programs are plenty."""
    wanted = 1 << (64 // runs).bit_length() >> 1
    spare = batch if forced_kernels() else batch * blocks // gpu().multiprocessors  # leaves four for each
    return max(1, min(wanted, spare))


def plan_ss2d(shape: Shape, dtype: torch.dtype, device: torch.device) -> OneStateSS2D | None:
    batch, H, W, D, R, _, P = shape
    if D % 8 or R > MOST_RANK or max(H * W, 1024) * max(D, 4 * P, H) >= 2**31:
        return None
    variant = Variant(dtype, D, R, choose_channels(D, R, dtype))
    if not _family.runs(variant, device, is_worthwhile(True, batch * 4 * D, H * W)):
        return None
    images = _images_in_a_program(batch, ceil_div(H * W, run_length(1, dtype)), ceil_div(D, variant.channels))
    return OneStateSS2D(shape, variant, images)
