"""The recurrence. A lane owns a channel, and a warp owns J = N / 4 consecutive states of it.

A walker's numbers are tuples of (warp, channel) tensors, each one register: one for each of its states,
or one for each step of half a chunk. It reads its inputs from shared memory and leaves its results there.

With decay a_t, the state's gradient is g_t = dy_t C_t + m_t, where the adjoint m_t = a_(t+1) g_(t+1).
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from fastcrop.triton_kernels.tuned.common import indices
from fastcrop.triton_kernels.tuned.many_states.layouts import (
    CHANNELS,
    HALF,
    ONE_TILE,
    STEPS,
    TILE_FOR_EACH_WARP,
    UNSWIZZLED,
    WALKER,
    WARPS,
    quad_sums_layout,
    state_layout,
    walker_registers,
)

_SUM_MMA = gl.constexpr(gl.NVMMADistributedLayout([2, 0], [4, 1], [16, 8]))
_QUAD_SUMS = gl.constexpr(gl.SwizzledSharedLayout(16, 1, 2, [1, 0]))


class Staged(NamedTuple):
    """A chunk's inputs, in shared memory."""

    dt: Any  # (channel, step)
    dt_u: Any
    B: Any  # (warp, its states x steps)
    C: Any


class Sums(NamedTuple):
    """What the backward walk leaves in shared memory to be added up."""

    d_dt: Any  # (warp x channel, step), times log2(e)
    d_dt_u: Any
    y: Any  # only for a gate
    coefficients: Any  # see `sum_quads`


@gluon.jit
def allocate_tile() -> gl.tensor:
    return gl.allocate_shared_memory(gl.float32, [CHANNELS, STEPS], ONE_TILE)


@gluon.jit
def allocate_tile_for_each_warp() -> gl.tensor:
    return gl.allocate_shared_memory(gl.float32, [WARPS * CHANNELS, STEPS], TILE_FOR_EACH_WARP)


@gluon.jit
def allocate_coefficients(N: gl.constexpr) -> gl.tensor:
    return gl.allocate_shared_memory(gl.float32, [WARPS, N // WARPS * STEPS], UNSWIZZLED)


@gluon.jit
def allocate_staged(N: gl.constexpr) -> Staged:
    return Staged(allocate_tile(), allocate_tile(), allocate_coefficients(N), allocate_coefficients(N))


@gluon.jit
def allocate_sums(N: gl.constexpr, GATED: gl.constexpr) -> Sums:
    d_dt, d_dt_u = allocate_tile_for_each_warp(), allocate_tile_for_each_warp()
    y = allocate_tile_for_each_warp() if GATED else 0
    return Sums(d_dt, d_dt_u, y, gl.allocate_shared_memory(gl.float32, [2 * N, 128], _QUAD_SUMS))


@gluon.jit
def unstack(x: gl.tensor) -> tuple:
    """(warp, channel, K) as a tuple of K registers. This and `stack` cost no instructions."""
    if x.shape[2] == 1:
        return (gl.convert_layout(x.reshape(WARPS, CHANNELS), WALKER, assert_trivial=True),)
    else:
        low, high = x.reshape(WARPS, CHANNELS, 2, x.shape[2] // 2).permute(0, 1, 3, 2).split()
        return unstack(low) + unstack(high)


@gluon.jit
def stack(xs: gl.tuple) -> gl.tensor:
    if len(xs) == 1:
        stacked = xs[0].reshape(WARPS, CHANNELS, 1)
    else:
        pair = gl.join(stack(xs[: len(xs) // 2]), stack(xs[len(xs) // 2 :]))
        stacked = pair.permute(0, 1, 3, 2).reshape(WARPS, CHANNELS, len(xs))
    return gl.convert_layout(stacked, walker_registers(len(xs)), assert_trivial=True)


@gluon.jit
def owned(N: gl.constexpr) -> tuple:
    """The warp, channel and j of each of a walker's states. The state's index is warp J + j."""
    LAYOUT: gl.constexpr = walker_registers(N // WARPS)
    warp, channel = indices(WARPS, CHANNELS, gl.SliceLayout(2, LAYOUT))
    j = gl.arange(0, N // WARPS, gl.SliceLayout(0, gl.SliceLayout(1, LAYOUT)))
    return warp[:, :, None], channel[:, :, None], j[None, None, :]


@gluon.jit
def read_channel(tile: gl.tensor, SECOND: gl.constexpr) -> tuple:
    """The first or second half of the lane's channel."""
    steps = tile.slice(HALF * SECOND, HALF, 1).load(gl.SliceLayout(0, walker_registers(HALF)))
    return unstack(steps.expand_dims(0).broadcast_to(WARPS, CHANNELS, HALF))


@gluon.jit
def read_state(coefficients: gl.tensor, SECOND: gl.constexpr, J: gl.constexpr) -> tuple:
    """The first or second half of B or C, for the warp's J-th state."""
    steps = coefficients.slice(STEPS * J + HALF * SECOND, HALF, 1).load(
        gl.SliceLayout(1, walker_registers(HALF))
    )
    return unstack(steps.expand_dims(1).broadcast_to(WARPS, CHANNELS, HALF))


@gluon.jit
def _write(tiles: gl.tensor, SECOND: gl.constexpr, steps: gl.tuple) -> None:
    tiles.slice(HALF * SECOND, HALF, 1).store(stack(steps).reshape(WARPS * CHANNELS, HALF))


@gluon.jit
def sum_warps(tiles: gl.tensor, TILE: gl.constexpr) -> gl.tensor:
    a, b, c, d = [tiles.slice(warp * CHANNELS, CHANNELS).load(TILE) for warp in (0, 1, 2, 3)]
    return (a + b) + (c + d)


@gluon.jit
def decays_of(dt: gl.tuple, rate: gl.tensor) -> tuple:
    return [gl.exp2(step * rate) for step in dt]  # type: ignore[return-value]


@gluon.jit
def walk(h: gl.tensor, decays: gl.tuple, dt_u: gl.tuple, B: gl.tuple) -> tuple:
    """One state through half a chunk: the h that enters, and then each step's."""
    states = (h,)  # type: tuple
    for t in gl.static_range(HALF):
        states += (gl.fma(decays[t], states[t], dt_u[t] * B[t]),)
    return states


@gluon.jit
def walk_back(m: gl.tensor, decays: gl.tuple, dy: gl.tuple, C: gl.tuple) -> tuple:
    """One adjoint back through half a chunk: each step's g, and the m that it sends to the step before."""
    g, sent = (), ()  # type: tuple, tuple
    for t in gl.static_range(HALF - 1, -1, -1):
        g = (gl.fma(dy[t], C[t], m),) + g  # noqa: RUF005 (no * in Triton)
        m = g[0] * decays[t]
        sent = (m,) + sent  # noqa: RUF005
    return g, sent


@gluon.jit
def _add_products(totals: gl.tuple, xs: gl.tuple, ys: gl.tuple) -> tuple:
    """totals + xs ys, step by step; the products alone if there are no totals yet."""
    sums = ()  # type: tuple
    for t in gl.static_range(len(xs)):
        sums += (xs[t] * ys[t] if len(totals) == 0 else gl.fma(xs[t], ys[t], totals[t]),)
    return sums


@gluon.jit
def advance(
    entering: gl.tuple, rates: gl.tuple, staged: Staged, y_tiles: gl.tensor, SECOND: gl.constexpr
) -> tuple:
    """Take every state through half a chunk, and write the warp's share of y."""
    dt, dt_u = read_channel(staged.dt, SECOND), read_channel(staged.dt_u, SECOND)
    y, leaving = (), ()  # type: tuple, tuple
    for j in gl.static_range(len(rates)):
        h = walk(entering[j], decays_of(dt, rates[j]), dt_u, read_state(staged.B, SECOND, j))
        y = _add_products(y, h[1:], read_state(staged.C, SECOND, j))
        leaving += (h[HALF],)
    _write(y_tiles, SECOND, y)
    return leaving


@gluon.jit
def summarize(
    carried: gl.tuple,
    span: gl.tensor,
    rates: gl.tuple,
    dt_tile: gl.tensor,
    drive_tile: gl.tensor,
    coefficients: gl.tensor,
    SECOND: gl.constexpr,
    BACK: gl.constexpr,
) -> tuple:
    """Take every state through half a chunk, or every adjoint back, and add its steps to `span`."""
    dt, drive = read_channel(dt_tile, SECOND), read_channel(drive_tile, SECOND)
    leaving = ()  # type: tuple
    for j in gl.static_range(len(rates)):
        decays, row = decays_of(dt, rates[j]), read_state(coefficients, SECOND, j)
        if BACK:
            leaving += (walk_back(carried[j], decays, drive, row)[1][0],)
        else:
            leaving += (walk(carried[j], decays, drive, row)[HALF],)
    return leaving, span + (((dt[0] + dt[1]) + (dt[2] + dt[3])) + ((dt[4] + dt[5]) + (dt[6] + dt[7])))


@gluon.jit
def reach_middle(entering: gl.tuple, rates: gl.tuple, staged: Staged, first_decays: gl.tuple) -> tuple:
    """The states after a chunk's first half. `first_decays` are those of the warp's first state."""
    dt, dt_u = read_channel(staged.dt, 0), read_channel(staged.dt_u, 0)
    middle = ()  # type: tuple
    for j in gl.static_range(len(rates)):
        decays = first_decays if j == 0 else decays_of(dt, rates[j])
        middle += (walk(entering[j], decays, dt_u, read_state(staged.B, 0, j))[HALF],)
    return middle


@gluon.jit
def differentiate(
    entering: gl.tuple,
    adjoints: gl.tuple,
    dA: gl.tuple,
    rates: gl.tuple,
    first_decays: gl.tuple,
    staged: Staged,
    dy_tile: gl.tensor,
    sums: Sums,
    SECOND: gl.constexpr,
    GATED: gl.constexpr,
    EXACT: gl.constexpr,
) -> tuple:
    """Walk half a chunk again and then back, filling its part of `sums`. Returns the new adjoints and dA."""
    dt, dt_u = read_channel(staged.dt, SECOND), read_channel(staged.dt_u, SECOND)
    dy = read_channel(dy_tile, SECOND)
    d_dt, d_dt_u, y, new_adjoints, new_dA = (), (), (), (), ()  # type: tuple, tuple, tuple, tuple, tuple
    for j in gl.static_range(len(rates)):
        B, C = read_state(staged.B, SECOND, j), read_state(staged.C, SECOND, j)
        decays = first_decays if j == 0 and not SECOND else decays_of(dt, rates[j])
        h = walk(entering[j], decays, dt_u, B)
        g, sent = walk_back(adjoints[j], decays, dy, C)
        d_exponent, d_rate = _add_products((), sent, h), dA[j]
        for t in gl.static_range(HALF - 1, -1, -1):
            d_rate = gl.fma(d_exponent[t], dt[t], d_rate)
        d_dt, d_dt_u = _add_products(d_dt, d_exponent, (rates[j],) * HALF), _add_products(d_dt_u, g, B)
        y = _add_products(y, h[1:], C)
        quads = sum_quads(_add_products((), g, dt_u), _add_products((), h[1:], dy), EXACT)
        sums.coefficients.slice((SECOND * len(rates) + j) * WARPS, WARPS).store(quads)
        new_adjoints, new_dA = new_adjoints + (sent[0],), new_dA + (d_rate,)  # noqa: RUF005
    _write(sums.d_dt, SECOND, d_dt)
    _write(sums.d_dt_u, SECOND, d_dt_u)
    if GATED:
        _write(sums.y, SECOND, y)
    return new_adjoints, new_dA


@gluon.jit
def sum_quads(dB: gl.tuple, dC: gl.tuple, EXACT: gl.constexpr) -> gl.tensor:
    """Sums over each four lanes, as (warp, quad x step x B or C).

    A tensor core adds them, by a product with zeros and ones, in a tenth of the instructions that
    shuffles take. It reads only 11 bits of each term, so for fp32 a second product adds the rest.
    """
    k, column = indices(32, 8, gl.DotOperandLayout(1, _SUM_MMA, 1))
    ones = gl.where(k // 4 == column, 1.0, 0.0)
    terms = (
        gl.join(stack(dB), stack(dC)).reshape(WARPS, 8, 4, 4, 2, 2).permute(0, 4, 1, 3, 5, 2).reshape(64, 32)
    )
    terms = gl.convert_layout(terms, gl.DotOperandLayout(0, _SUM_MMA, 1), assert_trivial=True)
    sums = gl.zeros((64, 8), gl.float32, _SUM_MMA)
    if EXACT:
        read = (terms.to(gl.int32, bitcast=True) & -0x2000).to(gl.float32, bitcast=True)
        sums = mma_v2(terms - read, ones, sums, "tf32")
    sums = mma_v2(terms, ones, sums, "tf32")
    return sums.reshape(WARPS, 2, 8, 4, 2).permute(0, 2, 3, 1, 4).reshape(WARPS, 128)


@gluon.jit
def sum_channels(coefficients: gl.tensor, N: gl.constexpr) -> tuple:
    """dB and dC, (state, step), from the quads' sums."""
    quads = coefficients.load(quad_sums_layout(N)).reshape(2, N // WARPS, WARPS, 8, 2 * HALF)
    dB, dC = gl.sum(quads, 3).permute(2, 1, 0, 3).reshape(N, STEPS, 2).split()
    return [gl.convert_layout(x, state_layout(N), assert_trivial=True) for x in (dB, dC)]  # type: ignore[return-value]
