"""What is done once for each channel and step, on a (channel, step) tile: loads, softplus and parameters."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fastcrop.triton_kernels.common import LOG2_E
from fastcrop.triton_kernels.recurrence import decay_rate, softplus
from fastcrop.triton_kernels.selective_scan.tile import sigmoid
from fastcrop.triton_kernels.tuned.many_states.addresses import (
    load_coefficients,
    load_pixels,
    load_steps,
    partial_row,
    state_pointers,
    tile_mask,
    tile_rows,
)
from fastcrop.triton_kernels.tuned.many_states.layouts import CHANNELS, ROWS, STEPS, WARPS
from fastcrop.triton_kernels.tuned.many_states.low_rank import load_factors, load_low_rank, project
from fastcrop.triton_kernels.tuned.many_states.place import Options, Place
from fastcrop.triton_kernels.tuned.many_states.walker import Staged, owned, stack, unstack


class Parameters(NamedTuple):
    rates: Any  # the walker's A, in base 2
    D: Any  # (channel, 1)
    bias: Any
    factors: Any  # only for `ss2d`


class Fetched(NamedTuple):
    """A chunk's loads, which are started a chunk before they are needed."""

    u: Any
    delta: Any  # or the low-rank step
    B: Any
    C: Any


@gluon.jit
def load_parameters(inputs: gl.tensor, at: Place, V: Options) -> Parameters:
    pointers, real = state_pointers(inputs.A_logs if V.RANKS else inputs.A, at.channel, 1, at, V)
    A = gl.load(pointers, real, 0.0)
    if V.RANKS:
        D, bias = _load_by_channel(inputs.Ds, at, V), _load_by_channel(inputs.dt_bias, at, V)
        return Parameters(unstack(decay_rate(-gl.exp(A))), D, bias, load_factors(inputs, at, V))
    else:
        D, bias = _load_by_channel(inputs.D, at, V), _load_by_channel(inputs.delta_bias, at, V)
        return Parameters(unstack(decay_rate(A)), D, bias, 0)


@gluon.jit
def _load_by_channel(ptr: gl.tensor, at: Place, V: Options) -> gl.tensor:
    row = tile_rows(V)
    if ptr is None:
        return gl.zeros_like(row).to(gl.float32)
    else:
        return gl.load(ptr + (at.channel + row), row < at.rows, 0.0)


@gluon.jit
def fetch(inputs: gl.tensor, at: Place, chunk: gl.tensor, V: Options) -> Fetched:
    if V.RANKS:
        u, delta = load_pixels(inputs.x, at, chunk, V), load_low_rank(inputs, at, chunk, V)
    else:
        u = load_steps(inputs.u, at.geometry.u, at, chunk, V)
        delta = load_steps(inputs.delta, at.geometry.delta, at, chunk, V)
    B, C = load_coefficients(inputs, at, chunk, V)
    return Fetched(u, delta, B, C)


@gluon.jit
def fetch_gate(inputs: gl.tensor, at: Place, chunk: gl.tensor, V: Options) -> gl.tensor:
    if V.GATED:
        return load_steps(inputs.z, at.geometry.z, at, chunk, V)
    else:
        return 0.0


@gluon.jit
def gate(values: gl.tensor, z: gl.tensor, V: Options) -> tuple:
    """values silu(z), and its slope in z."""
    values = values.to(gl.float32)
    if V.GATED:
        z = z.to(gl.float32)
        s = sigmoid(z)
        return values * s * z, values * s * (1 + z * (1 - s))
    else:
        return values, 0.0


@gluon.jit
def step_size(fetched: Fetched, parameters: Parameters, at: Place, chunk: gl.tensor, V: Options) -> tuple:
    """dt and its slope. Past either end dt is zero, which leaves the state as it is."""
    if V.RANKS:
        dt = project(parameters.factors, fetched.delta, chunk) + parameters.bias
    else:
        dt = fetched.delta.to(gl.float32) + parameters.bias
    slope = 1.0
    if V.SOFTPLUS:  # a sequence's is always precise, because A's and the bias's gradients are fp32
        dt, slope = softplus(dt, V.EXACT or not V.RANKS)
    return gl.where(tile_mask(at, chunk, V), dt, 0.0), slope


@gluon.jit
def stage_coefficients(shared: gl.tensor, values: gl.tensor) -> None:
    shared.store(values.to(gl.float32).reshape(WARPS, values.numel // WARPS))


@gluon.jit
def stage(
    staged: Staged, fetched: Fetched, parameters: Parameters, at: Place, chunk: gl.tensor, V: Options
) -> tuple:
    """Hands a chunk to the walkers. Returns u and softplus's slope."""
    dt, slope = step_size(fetched, parameters, at, chunk, V)
    u = fetched.u.to(gl.float32)
    staged.dt.store(dt)
    staged.dt_u.store(dt * u)
    stage_coefficients(staged.B, fetched.B)
    stage_coefficients(staged.C, fetched.C)
    return u, slope


@gluon.jit
def sum_own_steps(tile: gl.tensor, V: Options) -> gl.tensor:
    """Adds the steps that one thread holds."""
    OWN: gl.constexpr = 2 if V.RANKS else 4
    return gl.sum(tile.reshape(CHANNELS, STEPS // OWN, OWN), 2)


@gluon.jit
def store_parameter_gradients(
    grads: gl.tensor, dA: gl.tuple, dD: gl.tensor, d_bias: gl.tensor, rates: gl.tuple, at: Place, V: Options
) -> None:
    """The segment's share. dD and d_bias come from `sum_own_steps`."""
    if V.RANKS:
        pointers, real = state_pointers(grads.A_logs, partial_row(at), 1, at, V)
        gl.store(pointers, stack(dA) * (stack(rates) * (1 / LOG2_E)), real)
        D_ptr, bias_ptr = grads.Ds + partial_row(at), grads.dt_bias + partial_row(at)
    else:
        dim = at.sizes.groups * at.sizes.width
        A_ptr = grads.parameters + ((partial_row(at) - at.channel) * (V.N + 2) + at.channel)
        warp, channel, j = owned(V.N)
        gl.store(A_ptr + ((warp * (V.N // WARPS) + j) * dim + channel), stack(dA), channel < at.rows)
        D_ptr, bias_ptr = A_ptr + V.N * dim, A_ptr + (V.N + 1) * dim
    _store_by_channel(D_ptr, dD, at)
    _store_by_channel(bias_ptr, d_bias, at)


@gluon.jit
def _store_by_channel(ptr: gl.tensor, sums: gl.tensor, at: Place) -> None:
    # Triton 3.6 silently gives wrong sums over lane bits that are not neighbours, as a tile's are.
    total, row = gl.sum(gl.convert_layout(sums, ROWS), 1), gl.arange(0, CHANNELS, gl.SliceLayout(1, ROWS))
    gl.store(ptr + row, total, row < at.rows)
