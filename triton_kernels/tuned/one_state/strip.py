"""The recurrence with one state, for a *strip* of four *runs* of consecutive steps, in registers.

A tile is (channels, steps). A warp has 16 channels, and each of its lanes has one run of two of them, so
four neighbouring lanes make a strip. Each lane summarises its run, the four chain their summaries, and each
then walks its run from the state that enters it. The adjoint does the same in reverse.

With decay a_t, the state is h_t = a_t h_(t-1) + dt_t x_t B_t, and its gradient is
g_t = a_(t+1) g_(t+1) + dy_t C_t.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fastcrop.triton_kernels.common import LOG2_E
from fastcrop.triton_kernels.tuned.common import indices


@gluon.constexpr_function
def tile_layout(channels: int, run: int) -> gl.DistributedLinearLayout:
    """With a run of 1, it is the layout of one number for each run: (channels, 4)."""
    registers = [[0, 1 << bit] for bit in range(run.bit_length() - 1)] + [[8, 0]]
    lanes = [[0, run], [0, 2 * run], [1, 0], [2, 0], [4, 0]]
    warps = [[1 << bit, 0] for bit in range(4, channels.bit_length() - 1)]
    return gl.DistributedLinearLayout(registers, lanes, warps, [], [channels, 4 * run])


@gluon.jit
def as_tile(values: gl.tensor) -> gl.tensor:
    """Only renames registers, as do `unstack` and `stack`."""
    return gl.convert_layout(values, tile_layout(values.shape[0], values.shape[1] // 4), assert_trivial=True)


@gluon.jit
def unstack(tile: gl.tensor) -> tuple:
    """A tuple of the runs' 8 or 16 steps, each (channels, 4)."""
    if tile.shape[1] == 64:
        return _split_bits(tile.reshape(tile.shape[0], 4, 2, 2, 2, 2))
    else:
        return _split_bits(tile.reshape(tile.shape[0], 4, 2, 2, 2))


@gluon.jit
def _split_bits(values: gl.tensor) -> tuple:
    if len(values.shape) == 2:
        return (as_tile(values),)
    else:
        even, odd = [_split_bits(half) for half in values.split()]
        steps = ()  # type: tuple
        for i in gl.static_range(len(even)):
            steps += (even[i], odd[i])
        return steps


@gluon.jit
def stack(steps: gl.tuple) -> gl.tensor:
    return as_tile(_join_bits(steps).reshape(steps[0].shape[0], 4 * len(steps)))


@gluon.jit
def _join_bits(steps: gl.tuple) -> gl.tensor:
    if len(steps) == 1:
        return steps[0]
    else:
        return gl.join(_join_bits(steps[0::2]), _join_bits(steps[1::2]))


@gluon.jit
def split_channels(tile: gl.tensor) -> tuple:
    """The first and the second of each lane's two channels."""
    return tile.reshape(tile.shape[0] // 16, 2, 8, tile.shape[1]).permute(0, 2, 3, 1).split()


@gluon.jit
def join_channels(first: gl.tensor, second: gl.tensor) -> gl.tensor:
    return as_tile(gl.join(first, second).permute(0, 3, 1, 2).reshape(first.shape[0] * 16, first.shape[2]))


@gluon.jit
def _shuffle(values: gl.tensor, lane: gl.tensor) -> gl.tensor:
    SHUFFLE: gl.constexpr = "shfl.sync.idx.b32 $0, $1, $2, 31, 0xffffffff;"
    return gl.inline_asm_elementwise(SHUFFLE, "=r,r,r", [values, lane], gl.float32, is_pure=True, pack=1)


@gluon.jit
def _chain(
    decay: gl.tensor, end: gl.tensor, carry: gl.tensor, fresh: gl.tensor, REVERSE: gl.constexpr
) -> tuple:
    """What enters each run, and the next strip, when a run turns h into decay * h + end.

    The carry counts only in the run that comes first. Nothing enters a `fresh` run, not even a NaN.
    """
    channel, run = indices(decay.shape[0], 4, tile_layout(decay.shape[0], 1))
    before = channel % 8 * 4 + (run + (1 if REVERSE else 3)) % 4
    follows = (run != (3 if REVERSE else 0)) & (fresh == 0)
    entering = gl.where(fresh, 0.0, carry)
    for _ in gl.static_range(3):
        entering = gl.where(follows, _shuffle(decay * entering + end, before), entering)
    return entering, _shuffle(decay * entering + end, before)


@gluon.jit
def enter_runs(decays: gl.tensor, drives: gl.tensor, carry: gl.tensor, fresh: gl.tensor) -> tuple:
    """The state that enters each run, and the next carry. `drives` is dt x B."""
    a, u = unstack(decays), unstack(drives)
    decay, end = a[0], u[0]
    for t in gl.static_range(1, len(a)):
        decay, end = decay * a[t], a[t] * end + u[t]
    return _chain(decay, end, carry, fresh, False)


@gluon.jit
def states(decays: gl.tensor, drives: gl.tensor, h: gl.tensor) -> gl.tensor:
    """Every step's state, from the one that enters each run."""
    a, u = unstack(decays), unstack(drives)
    hs = ()  # type: tuple
    for t in gl.static_range(len(a)):
        h = gl.fma(a[t], h, u[t])
        hs += (h,)
    return stack(hs)


@gluon.jit
def state_gradients(decays: gl.tensor, dy_C: gl.tensor, carry: gl.tensor, fresh: gl.tensor) -> tuple:
    """Every step's g, and the carry for the strip before. A run is fresh if its sequence ends with it."""
    a, c = unstack(decays), unstack(dy_C)
    LAST: gl.constexpr = len(a) - 1
    decay, end = a[LAST], c[LAST]
    for t in gl.static_range(LAST - 1, -1, -1):
        decay, end = decay * a[t], a[t + 1] * end + c[t]
    adjoint, carry = _chain(decay, a[0] * end, carry, fresh, True)
    g = (adjoint + c[LAST],)  # type: tuple
    for t in gl.static_range(LAST - 1, -1, -1):
        g = (a[t + 1] * g[0] + c[t],) + g  # noqa: RUF005, Triton has no starred tuples
    return stack(g), carry


@gluon.jit
def gradients(
    g: gl.tensor,
    dt: gl.tensor,
    decays: gl.tensor,
    rate: gl.tensor,
    x: gl.tensor,
    B: gl.tensor,
    dy: gl.tensor,
    h: gl.tensor,
    dA: gl.tensor,
    d_skip: gl.tensor,
) -> tuple:
    """Walks each run again from the state h that enters it, adding to its sums for A and the skip.

    Returns the gradients of dt and of x (but for the skip), a tile of the terms of B's gradient
    (in each lane's first channel) and C's (in its second), and the two sums.
    """
    xB, g_dt = x * B, g * dt
    a, dts, xBs, g_dts, xs, dys = (
        unstack(decays),
        unstack(dt),
        unstack(xB),
        unstack(g_dt),
        unstack(x),
        unstack(dy),
    )
    decayed, hs = (), ()  # type: tuple, tuple
    for t in gl.static_range(len(a)):
        decayed += (a[t] * h,)
        h = gl.fma(dts[t], xBs[t], decayed[t])
        hs += (h,)
        dA = gl.fma(g_dts[t], decayed[t], dA)
        d_skip = gl.fma(xs[t], dys[t], d_skip)
    d_dt = g * (stack(decayed) * (rate * (1 / LOG2_E)) + xB)
    dB, dC = split_channels(g_dt * x), split_channels(dy * stack(hs))
    return d_dt, g_dt * B, join_channels(dB[0] + dB[1], dC[0] + dC[1]), dA, d_skip
