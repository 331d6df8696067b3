"""The scan's kernels. `states` and `adjoints` are (batch, dim, chunks, N): what enters each chunk from
its start, and the gradient that enters it from its end.

With decay a_t and c_t = dy_t C_t, the state's gradient is g_t = c_t + m_t, where the adjoint
m_t = a_(t+1) g_(t+1) obeys the state's recurrence backwards, driven by a_t c_t.
"""

import triton
import triton.language as tl

from fastcrop.triton_kernels.common import LOG2_E, steps
from fastcrop.triton_kernels.recurrence import chain, decay_rate
from fastcrop.triton_kernels.selective_scan.arguments import PLANES
from fastcrop.triton_kernels.selective_scan.runs import RUNS, run_indices, scan_chunk, store_runs, sum_runs
from fastcrop.triton_kernels.selective_scan.tile import (
    Sizes,
    Tile,
    load_channels,
    load_last_adjoint,
    load_rate,
    load_state_row,
    load_step_size,
    load_ungated_dy,
    plan_tile,
    sigmoid,
    steps_of_chunk,
    store_channels,
)

_RUN_TIME = ["dim", "groups", "units", "split", "plane", "sequences", "chunks"]
_RUNS_IN_A_PLANE = tl.constexpr(RUNS.value // PLANES)


@triton.jit(do_not_specialize=_RUN_TIME)
def scan_summarize(
    scan: tl.tensor,
    given: tl.tensor,
    spans_ptr: tl.tensor,
    states_ptr: tl.tensor,
    strides: tl.tensor,
    dim: tl.tensor,
    groups: tl.tensor,
    units: tl.tensor,
    split: tl.tensor,
    S: Sizes,
) -> None:
    """Each chunk's summed step, and the state (in a backward pass, the adjoint) that it sends on alone."""
    tile = plan_tile(strides, dim, groups, units, split, S)
    chunk, piece = tile.first_chunk, tile.sequence * tile.chunks + tile.first_chunk
    dt = load_step_size(scan, tile, chunk, S)[0]
    span = sum_runs(dt)
    ones = tl.full(span.shape, 1.0, tl.float32)
    # How long each step's contribution decays for: until the chunk's end, or back to its start.
    distance = scan_chunk(tl.full(dt.shape, 1.0, tl.float32), ones, dt, 0.0, given.dy is None)[0]
    if given.dy is None:
        drive = dt * load_channels(scan.u, strides.u, tile, chunk, S)
        coefficients, state_strides = scan.B, strides.B
    else:
        drive = load_ungated_dy(scan, given.dy, tile, chunk, S)
        coefficients, state_strides = scan.C, strides.C
        distance += dt
    tl.store(spans_ptr + piece, _total(span), tile.real)
    for n in steps(tl.full((), S.N, tl.int32), num_stages=1):
        rate = load_rate(scan, tile, n, S)
        terms = tl.exp2(distance * rate) * drive
        leaving = _total(terms * load_state_row(coefficients, state_strides, tile, n, chunk, S))
        if given.d_last_state is not None:
            leaving += tl.exp2(_total(span) * rate) * load_last_adjoint(given, tile, n, chunk, S)
        tl.store(states_ptr + piece * S.N + n, leaving, tile.real)


@triton.jit(do_not_specialize=_RUN_TIME)
def scan_carry(
    A_ptr: tl.tensor,
    spans_ptr: tl.tensor,
    states_ptr: tl.tensor,
    sequences: tl.tensor,
    dim: tl.tensor,
    chunks: tl.tensor,
    N: tl.constexpr,
    WAY: tl.constexpr,
    LANES: tl.constexpr,
    BATCHED: tl.constexpr,
) -> None:
    lane = tl.program_id(0).to(tl.int64) * LANES + tl.arange(0, LANES)
    sequence, n = lane // N, lane % N
    live, first = sequence < sequences, sequence * chunks + (0 if WAY > 0 else chunks - 1)
    rate = decay_rate(tl.load(A_ptr + sequence % dim * N + n))
    chain(spans_ptr + first, states_ptr + first * N + n, rate, live, chunks, WAY, WAY * N, BATCHED)


@triton.jit(do_not_specialize=_RUN_TIME)
def scan_forward(
    scan: tl.tensor,
    y_ptr: tl.tensor,
    last_state_ptr: tl.tensor,
    states_ptr: tl.tensor,
    plane: tl.tensor,
    strides: tl.tensor,
    dim: tl.tensor,
    groups: tl.tensor,
    units: tl.tensor,
    split: tl.tensor,
    S: Sizes,
) -> None:
    """`plane` is the distance between planes of checkpoints, or 0 if there is only one."""
    tile, run = plan_tile(strides, dim, groups, units, split, S), run_indices()
    for done in steps(tile.own_chunks, num_stages=1):
        chunk = tile.first_chunk + done
        states = states_ptr + (tile.sequence * tile.chunks + chunk) * S.N
        u, dt = load_channels(scan.u, strides.u, tile, chunk, S), load_step_size(scan, tile, chunk, S)[0]
        dt_u, span, y = dt * u, sum_runs(dt), _skip(scan, tile, u)
        is_last = chunk == tile.chunks - 1
        for n in steps(tl.full((), S.N, tl.int32), num_stages=1):
            rate, entering = load_rate(scan, tile, n, S), tl.load(states + n, tile.real & (chunk > 0), 0.0)
            decay, drive = tl.exp2(dt * rate), dt_u * load_state_row(scan.B, strides.B, tile, n, chunk, S)
            before, after = scan_chunk(decay, tl.exp2(span * rate), drive, entering, False)
            y += (decay * before + drive) * load_state_row(scan.C, strides.C, tile, n, chunk, S)
            # Two stores, because Triton 3.6 cannot choose between pointers for AMD.
            ends = tile.real & (run == RUNS - 1)
            store_runs(last_state_ptr + tile.sequence * S.N + n, after, ends & is_last)
            store_runs(states + S.N + n, after, ends & ~is_last & (split == 0))
            if S.PLANES:
                starts_plane = (
                    tile.real & ((run + 1) % _RUNS_IN_A_PLANE == 0) & (run < RUNS - 1) & (plane > 0)
                )
                store_runs(
                    states + n + ((run + 1) // _RUNS_IN_A_PLANE).to(tl.int64) * plane, after, starts_plane
                )
            tl.store(states + n, 0.0, tile.real & (chunk == 0))
        if scan.z is not None:
            z = load_channels(scan.z, strides.z, tile, chunk, S)
            y *= z * sigmoid(z)
        store_channels(y_ptr, tile, chunk, y)
        tl.debug_barrier()  # the next chunk's threads read states that others wrote


@triton.jit(do_not_specialize=_RUN_TIME)
def scan_backward(
    scan: tl.tensor,
    given: tl.tensor,
    states_ptr: tl.tensor,
    adjoints_ptr: tl.tensor,
    grads: tl.tensor,
    strides: tl.tensor,
    dim: tl.tensor,
    groups: tl.tensor,
    units: tl.tensor,
    split: tl.tensor,
    S: Sizes,
) -> None:
    """`grads` are `Partials`, with a part for each block of channels and for each chunk of each image."""
    tile = plan_tile(strides, dim, groups, units, split, S)
    blocks = tl.cdiv(dim // groups, S.BLOCK)
    part = (tile.image * groups + tile.group) * blocks + tile.block
    d_coefficients = grads.coefficients + part * (2 * S.N) * tile.length
    for done in steps(tile.own_chunks, num_stages=1, disable_licm=True):
        chunk = tile.first_chunk + tile.own_chunks - 1 - done
        t, piece = steps_of_chunk(chunk), tile.sequence * tile.chunks + chunk
        u, gradient = (
            load_channels(scan.u, strides.u, tile, chunk, S),
            load_ungated_dy(scan, given.dy, tile, chunk, S),
        )
        dt, slope = load_step_size(scan, tile, chunk, S)
        dt_u, span, y = dt * u, sum_runs(dt), _skip(scan, tile, u)
        d_exponents, d_dt_u = tl.zeros_like(dt), tl.zeros_like(dt)
        d_parameters = grads.parameters + (
            (tile.image * tile.chunks + chunk) * (S.N + 2) * dim + tile.channel
        )
        for n in steps(tl.full((), S.N, tl.int32), num_stages=1):
            rate, adjoints = load_rate(scan, tile, n, S), adjoints_ptr + piece * S.N + n
            B, C = (
                load_state_row(scan.B, strides.B, tile, n, chunk, S),
                load_state_row(scan.C, strides.C, tile, n, chunk, S),
            )
            decay, run_decay = tl.exp2(dt * rate), tl.exp2(span * rate)
            drive, c = dt_u * B, gradient * C
            decayed = (
                decay * scan_chunk(decay, run_decay, drive, tl.load(states_ptr + piece * S.N + n), False)[0]
            )
            h = decayed + drive
            y += h * C
            adjoint = tl.load(adjoints, tile.real & (chunk < tile.chunks - 1), 0.0)
            adjoint += load_last_adjoint(given, tile, n, chunk, S)
            m, after = scan_chunk(decay, run_decay, decay * c, adjoint, True)
            store_runs(adjoints - S.N, after, tile.real & (run_indices() == 0) & (chunk > 0) & (split == 0))

            g = c + m
            d_exponent = g * decayed
            d_exponents += d_exponent * rate
            d_dt_u += g * B
            tl.store(d_parameters + n * dim, _total(d_exponent * dt), tile.real)
            rows = d_coefficients + n.to(tl.int64) * tile.length + t
            tl.store(rows, tl.sum(g * dt_u, 0, keep_dims=True), t < tile.length)
            tl.store(
                rows + tile.length.to(tl.int64) * S.N,
                tl.sum(gradient * h, 0, keep_dims=True),
                t < tile.length,
            )

        if S.N > 1:  # reading these again is cheaper than the registers that would keep them
            u, slope = (
                load_channels(scan.u, strides.u, tile, chunk, S),
                load_step_size(scan, tile, chunk, S)[1],
            )
        d_delta = (d_exponents * (1 / LOG2_E) + d_dt_u * u) * slope
        store_channels(grads.delta, tile, chunk, d_delta)
        store_channels(grads.u, tile, chunk, d_dt_u * dt + _skip(scan, tile, gradient))
        tl.store(d_parameters + S.N * dim, _total(gradient * u), tile.real)
        tl.store(d_parameters + (S.N + 1) * dim, _total(d_delta), tile.real)
        if scan.z is not None:
            z = load_channels(scan.z, strides.z, tile, chunk, S)
            s = sigmoid(z)
            dy = load_channels(given.dy, strides.y, tile, chunk, S)
            store_channels(grads.z, tile, chunk, dy * y * s * (1 + z * (1 - s)))
        tl.debug_barrier()  # the next chunk's threads read adjoints that others wrote


@triton.jit
def _skip(scan: tl.tensor, tile: Tile, values: tl.tensor) -> tl.tensor:
    if scan.D is None:
        return tl.zeros_like(values)
    else:
        return values * tl.load(scan.D + tile.channel)


@triton.jit
def _total(values: tl.tensor) -> tl.tensor:
    return tl.sum(values, 1, keep_dims=True)
