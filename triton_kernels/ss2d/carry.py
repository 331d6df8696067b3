"""The state that enters each segment: summarise every segment alone, then chain the summaries.

The adjoint (the loss's gradient with respect to the state) obeys the same recurrence backwards, so
given dy both kernels handle it too, in the second half of the states array.
"""

import triton
import triton.language as tl

from fastcrop.triton_kernels.common import steps
from fastcrop.triton_kernels.recurrence import chain, decay_rate
from fastcrop.triton_kernels.ss2d.arguments import Inputs
from fastcrop.triton_kernels.ss2d.walk import (
    TILE,
    Sizes,
    load_map,
    load_parameters,
    load_step,
    plan_walk,
    segments_per_direction,
    states_at,
    step_size,
)


@triton.jit(do_not_specialize=["H", "W"])
def ss2d_summarize(
    inputs: Inputs,
    dy_ptr: tl.tensor,
    spans_ptr: tl.tensor,
    states_ptr: tl.tensor,
    adjoints_ptr: tl.tensor,
    H: tl.tensor,
    W: tl.tensor,
    S: Sizes,
) -> None:
    """Each segment's summed step (its span), and what leaves it if nothing enters."""
    # A tile's walks are neighbours in the grid, so all but the first find it in the cache.
    program = tl.program_id(0)
    group, direction = program % S.GROUPS, program // S.GROUPS % 4
    block, tile = program // (4 * S.GROUPS) % S.BLOCKS, program // (4 * S.GROUPS * S.BLOCKS)
    walk = plan_walk(tile, block, direction, group, H, W, S)
    dt_weight, dt_bias, rate, _ = load_parameters(inputs, walk, S)

    span = 0 * load_step(inputs, walk, 0, S)[0]  # zeros in x's layout, or Triton computes dt twice
    h = tl.zeros((S.BLOCK_N, TILE, S.BLOCK_D), tl.float32)
    adjoint, decay_so_far = h, h + 1
    for t in steps(walk.steps, num_stages=1):
        x, low_rank, B, C = load_step(inputs, walk, t, S)
        dt = step_size(low_rank, dt_weight, dt_bias)[0]
        decay = tl.exp2(dt * rate)
        h = decay * h + dt * x * B
        span += dt
        if dy_ptr is not None:
            dy = load_map(dy_ptr, walk, t)
            decay_so_far *= decay
            adjoint += decay_so_far * dy * C

    tl.store(spans_ptr + walk.segment * S.D + walk.channel, span, walk.real_element & (group == 0))
    pointers, mask = states_at(states_ptr, walk, S)
    tl.store(pointers, h, mask)
    if dy_ptr is not None:
        tl.store(states_at(adjoints_ptr, walk, S)[0], adjoint, mask)


@triton.jit(do_not_specialize=["H", "W"])
def ss2d_carry(
    A_logs_ptr: tl.tensor,
    spans_ptr: tl.tensor,
    states_ptr: tl.tensor,
    adjoints_ptr: tl.tensor,
    H: tl.tensor,
    W: tl.tensor,
    D: tl.constexpr,
    N: tl.constexpr,
    LANES: tl.constexpr,
    BATCHED: tl.constexpr,
) -> None:
    """Replace, in place, what leaves each segment alone by what enters it in the whole sequence."""
    BLOCKS: tl.constexpr = (N * D + LANES - 1) // LANES
    sequence = tl.program_id(0) // BLOCKS
    direction = sequence % 4
    lane = tl.program_id(0) % BLOCKS * LANES + tl.arange(0, LANES)
    live, channel = lane < N * D, lane % D
    rate = decay_rate(-tl.exp(tl.load(A_logs_ptr + (direction * D + channel) * N + lane // D, live, 0.0)))

    count = tl.where(direction % 2 == 0, H * tl.cdiv(W, TILE), W * tl.cdiv(H, TILE))
    first = sequence.to(tl.int64) * segments_per_direction(H, W)

    backwards = direction >= 2
    if adjoints_ptr is not None:
        states_ptr = adjoints_ptr if tl.program_id(1) == 1 else states_ptr
        backwards ^= tl.program_id(1) == 1
    first += tl.where(backwards, count - 1, 0)
    spans, states = spans_ptr + first * D + channel, states_ptr + first * (N * D) + lane
    if backwards:
        chain(spans, states, rate, live, count, -D, -N * D, BATCHED)
    else:
        chain(spans, states, rate, live, count, D, N * D, BATCHED)
