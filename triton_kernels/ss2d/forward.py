"""The output, given the state that enters each segment."""

import triton
import triton.language as tl

from fastcrop.triton_kernels.common import steps
from fastcrop.triton_kernels.ss2d.arguments import Inputs
from fastcrop.triton_kernels.ss2d.walk import (
    Sizes,
    load_map,
    load_parameters,
    load_step,
    plan_walk,
    states_at,
    step_size,
    store_sum,
)


@triton.jit(do_not_specialize=["H", "W"])
def ss2d_forward(
    inputs: Inputs,
    states_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    y_ptr: tl.tensor,
    H: tl.tensor,
    W: tl.tensor,
    S: Sizes,
) -> None:
    """One program makes all of a tile's walks, adding them up in fp32 `sums` while that is in the cache."""
    tile, block = tl.program_id(0) // S.BLOCKS, tl.program_id(0) % S.BLOCKS
    for index in steps(tl.full((), 4 * S.GROUPS, tl.int32), num_stages=1, disable_licm=True):
        walk = plan_walk(tile, block, index // S.GROUPS, index % S.GROUPS, H, W, S)
        dt_weight, dt_bias, rate, skip = load_parameters(inputs, walk, S)
        pointers, mask = states_at(states_ptr, walk, S)
        h = tl.load(pointers, mask, 0.0)
        for t in steps(walk.steps, num_stages=1):
            x, low_rank, B, C = load_step(inputs, walk, t, S)
            y = load_map(sums_ptr, walk, t, index > 0)
            dt = step_size(low_rank, dt_weight, dt_bias)[0]
            h = tl.exp2(dt * rate) * h + dt * x * B
            y = y + skip * x + tl.sum(h * C, 0, keep_dims=True)
            store_sum(sums_ptr, y_ptr, walk, t, y, index == 4 * S.GROUPS - 1)
        tl.debug_barrier()  # the next walk's threads read what others wrote
