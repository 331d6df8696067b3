"""Every gradient, given the state and the adjoint that enter each segment.

With decay a_t, input u_t = dt_t x_t B_t and c_t = dy_t C_t, the state is h_t = a_t h_(t-1) + u_t. Its
gradient is g_t = c_t + m_t, where the adjoint m_t = a_(t+1) g_(t+1). The gradient of log a_t,
q_t = g_t a_t h_(t-1), joins a forward and a backward quantity. With one state, the forward walk keeps
a_t h_(t-1) for the walk back. With more that would take N numbers a step, but

    q_t = q_(t+1) + c_t a_t h_(t-1) - m_t u_t,

whose terms each need only one walk, so one number summed over states will do. The sum restarts from an
exact value in every segment. Its rounding error grows with dt |A|, so a *steep* walk, where that is large,
finds each q_t directly instead.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from fastcrop.triton_kernels.common import LOG2_E, dot, steps
from fastcrop.triton_kernels.ss2d.arguments import Inputs
from fastcrop.triton_kernels.ss2d.walk import (
    TILE,
    Parameters,
    Sizes,
    Walk,
    load_map,
    load_parameters,
    load_step,
    plan_walk,
    states_at,
    step_size,
    store_map,
    store_sum,
)


class Buffers(NamedTuple):
    dy: Any
    states: Any
    adjoints: Any
    q_terms: Any  # scratch, fp32 and shaped like x
    dx_sums: Any  # likewise


@triton.jit(do_not_specialize=["H", "W", "pixels"])
def ss2d_backward(
    inputs: Inputs, buffers: Buffers, grads: Inputs, H: tl.tensor, W: tl.tensor, pixels: tl.tensor, S: Sizes
) -> None:
    """`grads` mirrors `inputs`. All but x's are partial sums, one for each block of channels (the
    projection) or tile (the parameters): unlike atomics, adding them afterwards repeats bit for bit."""
    tile, block = tl.program_id(0) // S.BLOCKS, tl.program_id(0) % S.BLOCKS
    d_projection = grads.projection + block.to(tl.int64) * pixels * (4 * S.P)
    for index in steps(tl.full((), 4 * S.GROUPS, tl.int32), num_stages=1, disable_licm=True):
        walk = plan_walk(tile, block, index // S.GROUPS, index % S.GROUPS, H, W, S)
        parameters = load_parameters(inputs, walk, S)
        row = _row(tile, walk, S)
        rate_q, steep = _walk_forward(inputs, buffers, grads, d_projection, row, walk, parameters, S)
        tl.debug_barrier()  # the next walk's threads read what others wrote
        if S.N > 1:  # noqa: SIM102, this one is decided when compiling
            if steep:
                _store_exact_q(inputs, buffers, walk, parameters, S)
                tl.debug_barrier()
        _walk_back(inputs, buffers, grads, d_projection, tile, walk, parameters, index, rate_q, steep, S)
        tl.debug_barrier()


@triton.jit
def _walk_forward(
    inputs: Inputs,
    buffers: Buffers,
    grads: Inputs,
    d_projection: tl.tensor,
    row: tl.tensor,
    walk: Walk,
    parameters: Parameters,
    S: Sizes,
) -> tuple:
    """What needs the state: dC, q's forward terms, and dA, from the state's derivative by A.

    Returns q at the far end, weighted by the rate and summed over states, and whether the walk is steep.
    """
    dt_weight, dt_bias, rate, _ = parameters
    pointers, mask = states_at(buffers.states, walk, S)
    h = tl.load(pointers, mask, 0.0)
    h_by_A, dA = tl.zeros_like(h), tl.zeros_like(h)
    d_skip = tl.zeros((1, TILE, S.BLOCK_D), tl.float32)
    longest = d_skip
    for t in steps(walk.steps, num_stages=S.STAGES):
        x, low_rank, B, C = load_step(inputs, walk, t, S)
        dy = load_map(buffers.dy, walk, t)
        dt = step_size(low_rank, dt_weight, dt_bias)[0]
        decay = tl.exp2(dt * rate)
        decayed, c = decay * h, dy * C
        h = decayed + dt * x * B
        h_by_A = decay * h_by_A + dt * decayed
        dA += c * h_by_A
        d_skip += dy * x
        longest = tl.maximum(longest, dt)
        q_term = decayed if S.N == 1 else tl.sum(rate * (c * decayed), 0, keep_dims=True)
        store_map(buffers.q_terms, walk, t, q_term)
        _store_channel_sums(d_projection + walk.row_start + t * walk.row_stride + (S.R + S.N), walk, dy * h)

    adjoint = tl.load(states_at(buffers.adjoints, walk, S)[0], mask, 0.0)
    dA_logs = tl.sum((dA + adjoint * h_by_A) * rate, 1, keep_dims=True) * (1 / LOG2_E)
    tl.store(grads.A_logs + row * S.N + walk.state, dA_logs, walk.real_channel & walk.real_state)
    tl.store(grads.Ds + row, tl.sum(d_skip, 1, keep_dims=True), walk.real_channel)
    STEEP: tl.constexpr = 128 if inputs.x.dtype.element_ty == tl.float32 else 4096
    steepest = tl.max(longest * tl.max(-rate, 0, keep_dims=True))
    return tl.sum(rate * adjoint * h, 0, keep_dims=True), steepest > STEEP


@triton.jit
def _store_exact_q(inputs: Inputs, buffers: Buffers, walk: Walk, parameters: Parameters, S: Sizes) -> None:
    """Replaces q's forward terms by q itself, walking to each step afresh."""
    dt_weight, dt_bias, rate, _ = parameters
    pointers, mask = states_at(buffers.adjoints, walk, S)
    adjoint = tl.load(pointers, mask, 0.0)
    for done in steps(walk.steps, num_stages=1):
        t = walk.steps - 1 - done
        h = tl.load(states_at(buffers.states, walk, S)[0], mask, 0.0)
        for earlier in steps(t, num_stages=1):
            x, low_rank, B, _C = load_step(inputs, walk, earlier, S)
            dt = step_size(low_rank, dt_weight, dt_bias)[0]
            h = tl.exp2(dt * rate) * h + dt * x * B
        x, low_rank, B, C = load_step(inputs, walk, t, S)
        dt = step_size(low_rank, dt_weight, dt_bias)[0]
        adjoint = tl.exp2(dt * rate) * (adjoint + load_map(buffers.dy, walk, t) * C)
        store_map(buffers.q_terms, walk, t, tl.sum(rate * (adjoint * h), 0, keep_dims=True))


@triton.jit
def _walk_back(
    inputs: Inputs,
    buffers: Buffers,
    grads: Inputs,
    d_projection: tl.tensor,
    tile: tl.tensor,
    walk: Walk,
    parameters: Parameters,
    index: tl.tensor,
    rate_q: tl.tensor,
    steep: tl.tensor,
    S: Sizes,
) -> None:
    """What needs the adjoint: dx, dB, and the step's gradient, taken on through its projection."""
    dt_weight, dt_bias, rate, skip = parameters
    pointers, mask = states_at(buffers.adjoints, walk, S)
    adjoint, rank = tl.load(pointers, mask, 0.0), tl.arange(0, S.BLOCK_R)[None, :]
    d_weight = tl.zeros((S.BLOCK_R, S.BLOCK_D), tl.float32)
    d_bias = tl.zeros((1, TILE, S.BLOCK_D), tl.float32)
    for done in steps(walk.steps, num_stages=S.STAGES):
        t = walk.steps - 1 - done
        x, low_rank, B, C = load_step(inputs, walk, t, S)
        dy, q_term = load_map(buffers.dy, walk, t), load_map(buffers.q_terms, walk, t)
        dx = load_map(buffers.dx_sums, walk, t, index > 0)
        dt, slope = step_size(low_rank, dt_weight, dt_bias)
        g = adjoint + dy * C
        d_dt_x = tl.sum(g * B, 0, keep_dims=True)
        if S.N == 1:
            rate_q = rate * (g * q_term)
        else:
            rate_q = q_term + tl.where(
                steep, 0.0, rate_q - dt * x * tl.sum(rate * adjoint * B, 0, keep_dims=True)
            )
        adjoint = tl.exp2(dt * rate) * g
        store_sum(buffers.dx_sums, grads.x, walk, t, dx + d_dt_x * dt + skip * dy, index == 4 * S.GROUPS - 1)

        d_row = d_projection + walk.row_start + t * walk.row_stride
        _store_channel_sums(d_row + S.R, walk, g * (dt * x))
        d_delta = (rate_q * (1 / LOG2_E) + d_dt_x * x) * slope
        d_bias += d_delta
        d_delta = tl.reshape(d_delta, (TILE, S.BLOCK_D)).to(low_rank.dtype)
        d_weight = dot(tl.trans(low_rank), d_delta, d_weight)
        d_low_rank = dot(d_delta, tl.trans(dt_weight))
        _add_group(d_row[:, None] + rank, d_low_rank, walk.real_line[:, None] & (rank < S.R), walk, S)

    rank, row = rank[:, :, None], _row(tile, walk, S)
    _add_group(grads.dt_weight + row * S.R + rank, d_weight[None], walk.real_channel & (rank < S.R), walk, S)
    # Several warps hold each of these sums, so adding to a stored one would be a race.
    row = _row(tile * S.GROUPS + walk.group, walk, S)
    tl.store(grads.dt_bias + row, tl.sum(d_bias, 1, keep_dims=True), walk.real_channel)


@triton.jit
def _row(part: tl.tensor, walk: Walk, S: Sizes) -> tl.tensor:
    """The walk's channels in a (part, direction, channel) array."""
    return (part.to(tl.int64) * 4 + walk.direction) * S.D + walk.channel


@triton.jit
def _store_channel_sums(rows: tl.tensor, walk: Walk, values: tl.tensor) -> None:
    mask = walk.real_line[None, :, None] & walk.real_state
    tl.store(rows[None, :, None] + walk.state, tl.sum(values, 2, keep_dims=True), mask)


@triton.jit
def _add_group(pointers: tl.tensor, values: tl.tensor, mask: tl.tensor, walk: Walk, S: Sizes) -> None:
    """Store what every group of states contributes to."""
    if S.GROUPS > 1:
        values += tl.load(pointers, mask & (walk.group > 0), 0.0)
    tl.store(pointers, values, mask)
