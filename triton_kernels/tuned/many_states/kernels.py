"""The kernels. A program takes 32 channels through one segment of a sequence, a chunk at a time.

Its threads play two roles, which meet in shared memory: see tile.py and walker.py. Each trip starts the
next chunk's loads, walks this chunk, stores its results and then stages the next. A segment is usually the
whole sequence. If it is not, `many_states_summarize` first finds what each segment sends to the next.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fastcrop.triton_kernels.common import LOG2_E
from fastcrop.triton_kernels.tuned.common import opaque
from fastcrop.triton_kernels.tuned.many_states import low_rank, tile, walker
from fastcrop.triton_kernels.tuned.many_states.addresses import (
    first_row,
    load_dy,
    saved_pointers,
    state_pointers,
    store_coefficients,
    store_tile,
    tile_mask,
)
from fastcrop.triton_kernels.tuned.many_states.layouts import (
    CHANNELS,
    HALF,
    STEPS,
    WALKER,
    WARPS,
    tile_layout,
)
from fastcrop.triton_kernels.tuned.many_states.place import Options, Place, Sizes, locate

_BATCHED = gl.constexpr(4)  # summaries loaded at once


@gluon.jit(do_not_specialize=["plane"])
def many_states_forward(
    inputs: gl.tensor,
    y_ptr: gl.tensor,
    last_state_ptr: gl.tensor,
    saved_ptr: gl.tensor,
    summaries_ptr: gl.tensor,
    plane: gl.tensor,
    sizes: Sizes,
    geometry: gl.tensor,
    V: Options,
) -> None:
    """`plane` is the number of rows of N in a plane of checkpoints, or 0 if backward will not need them."""
    at = locate(sizes, geometry, gl.program_id(1), V)
    fetched, parameters = tile.fetch(inputs, at, at.first_chunk, V), tile.load_parameters(inputs, at, V)
    staged, y_tiles = walker.allocate_staged(V.N), walker.allocate_tile_for_each_warp()
    h = _cross_segments(_zeros(V), summaries_ptr, at, False, V)
    u = tile.stage(staged, fetched, parameters, at, at.first_chunk, V)[0]

    for index in range(at.first_chunk, at.end_chunk):
        chunk = opaque(index)
        ahead, z = tile.fetch(inputs, at, chunk + 1, V), tile.fetch_gate(inputs, at, chunk, V)
        saved, kept = saved_pointers(saved_ptr, plane, at, chunk, V)
        gl.store(saved, walker.stack(h), kept)
        h = walker.advance(h, parameters.rates, staged, y_tiles, 0)
        if chunk * STEPS + HALF < at.sizes.L:
            h = walker.advance(h, parameters.rates, staged, y_tiles, 1)
        y = walker.sum_warps(y_tiles, tile_layout(V.RANKS)) + parameters.D * u
        store_tile(y_ptr, tile.gate(y, z, V)[0], at, chunk, V)
        if chunk + 1 < at.end_chunk:
            u = tile.stage(staged, ahead, parameters, at, chunk + 1, V)[0]

    if last_state_ptr is not None:
        last, real = state_pointers(last_state_ptr, first_row(at), 1, at, V)
        gl.store(last, walker.stack(h), real & (at.segment == at.sizes.segments - 1))


@gluon.jit(do_not_specialize=["primed", "plane"])
def many_states_backward(
    inputs: gl.tensor,
    given: gl.tensor,
    saved_ptr: gl.tensor,
    summaries_ptr: gl.tensor,
    grads: gl.tensor,
    primed: gl.tensor,
    plane: gl.tensor,
    sizes: Sizes,
    geometry: gl.tensor,
    V: Options,
) -> None:
    """Recomputes each chunk's states from the one that forward saved. `grads` are partial sums.

    `primed` says whether the last state's gradient is real. As an option it would be a second kernel, and
    the self-check would have tried only one.
    """
    TILE: gl.constexpr = tile_layout(V.RANKS)
    at = locate(sizes, geometry, gl.program_id(1), V)
    last = at.end_chunk - 1
    fetched, parameters = tile.fetch(inputs, at, last, V), tile.load_parameters(inputs, at, V)
    dy, d_gate = tile.gate(load_dy(given.dy, at, last, V), tile.fetch_gate(inputs, at, last, V), V)
    saved = _load_saved(saved_ptr, plane, at, last, V)
    staged, dy_tile, sums = (
        walker.allocate_staged(V.N),
        walker.allocate_tile(),
        walker.allocate_sums(V.N, V.GATED),
    )
    adjoints = _cross_segments(_last_adjoints(given, primed, at, V), summaries_ptr, at, True, V)
    u, slope = tile.stage(staged, fetched, parameters, at, last, V)
    dy_tile.store(dy)

    rates, dA, dD = parameters.rates, _zeros(V), tile.sum_own_steps(gl.zeros_like(u), V)
    d_bias, d_weights = dD, low_rank.no_d_weights(V) if V.RANKS else 0.0
    for done in range(at.end_chunk - at.first_chunk):
        chunk, h = opaque(last - done), walker.unstack(saved)
        earlier = gl.maximum(chunk - 1, 0)
        ahead, saved = tile.fetch(inputs, at, earlier, V), _load_saved(saved_ptr, plane, at, earlier, V)
        dy_ahead, z_ahead = load_dy(given.dy, at, earlier, V), tile.fetch_gate(inputs, at, earlier, V)

        # A whole chunk's decays and states would spill, so its first half is walked twice.
        decays = walker.decays_of(walker.read_channel(staged.dt, 0), rates[0])
        if chunk * STEPS + HALF < at.sizes.L:
            middle = walker.reach_middle(h, rates, staged, decays)
            adjoints, dA = walker.differentiate(
                middle, adjoints, dA, rates, decays, staged, dy_tile, sums, 1, V.GATED, V.EXACT
            )
        adjoints, dA = walker.differentiate(
            h, adjoints, dA, rates, decays, staged, dy_tile, sums, 0, V.GATED, V.EXACT
        )

        # These are read before the sums' barrier, so that staging needs no other.
        dt, dy = staged.dt.load(TILE), dy_tile.load(TILE)
        d_dt, d_dt_u = walker.sum_warps(sums.d_dt, TILE) * (1 / LOG2_E), walker.sum_warps(sums.d_dt_u, TILE)
        d_delta = gl.where(tile_mask(at, chunk, V), (d_dt + d_dt_u * u) * slope, 0.0)
        dD, d_bias = dD + tile.sum_own_steps(dy * u, V), d_bias + tile.sum_own_steps(d_delta, V)
        store_tile(grads.x if V.RANKS else grads.u, d_dt_u * dt + parameters.D * dy, at, chunk, V)
        if V.RANKS:
            low_rank.hold_d_delta(parameters.factors, d_delta)
        else:
            store_tile(grads.delta, d_delta, at, chunk, V)
        if V.GATED:
            store_tile(grads.z, (walker.sum_warps(sums.y, TILE) + parameters.D * u) * d_gate, at, chunk, V)
        dB, dC = walker.sum_channels(sums.coefficients, V.N)
        store_coefficients(grads, dB, dC, at, chunk, V)

        if chunk > at.first_chunk:
            u, slope = tile.stage(staged, ahead, parameters, at, earlier, V)
            dy, d_gate = tile.gate(dy_ahead, z_ahead, V)
            dy_tile.store(dy)
        if V.RANKS:  # after staging, whose barrier it shares
            d_weights = low_rank.project_back(parameters.factors, d_weights, grads, at, chunk, V)

    tile.store_parameter_gradients(grads, dA, dD, d_bias, rates, at, V)
    if V.RANKS:
        low_rank.store_d_weights(grads, d_weights, at, V)


@gluon.jit
def many_states_summarize(
    inputs: gl.tensor,
    dy_ptr: gl.tensor,
    summaries_ptr: gl.tensor,
    sizes: Sizes,
    geometry: gl.tensor,
    V: Options,
) -> None:
    """A segment's whole decay, and the state (or, given dy, the adjoint) that leaves it if none enters.

    The segment that has nobody to send them to is left out.
    """
    BACK: gl.constexpr = dy_ptr is not None
    at = locate(sizes, geometry, gl.program_id(1) + (1 if BACK else 0), V)
    parameters = tile.load_parameters(inputs, at, V)
    dt_tile, drive_tile, coefficients = (
        walker.allocate_tile(),
        walker.allocate_tile(),
        walker.allocate_coefficients(V.N),
    )
    chunk = at.end_chunk - 1 if BACK else at.first_chunk
    fetched, z = tile.fetch(inputs, at, chunk, V), tile.fetch_gate(inputs, at, chunk, V)
    drive = load_dy(dy_ptr, at, chunk, V) if BACK else fetched.u
    carried = _zeros(V)
    span = carried[0]
    for _ in range(at.end_chunk - at.first_chunk):
        dt = tile.step_size(fetched, parameters, at, chunk, V)[0]
        dt_tile.store(dt)
        drive_tile.store(tile.gate(drive, z, V)[0] if BACK else dt * drive.to(gl.float32))
        tile.stage_coefficients(coefficients, fetched.C if BACK else fetched.B)

        # It stays at least 0, because the first segment is never walked back.
        chunk = opaque(chunk - 1 if BACK else chunk + 1)
        fetched, z = tile.fetch(inputs, at, chunk, V), tile.fetch_gate(inputs, at, chunk, V)
        drive = load_dy(dy_ptr, at, chunk, V) if BACK else fetched.u
        for half in gl.static_range(2):
            carried, span = walker.summarize(
                carried,
                span,
                parameters.rates,
                dt_tile,
                drive_tile,
                coefficients,
                1 - half if BACK else half,
                BACK,
            )

    summary = _summary_pointers(summaries_ptr, at.segment, at, V)
    gl.store(summary, walker.stack([gl.exp2(span * rate) for rate in parameters.rates]))
    gl.store(summary + CHANNELS * V.N, walker.stack(carried))


@gluon.jit
def _summary_pointers(ptr: gl.tensor, segment: gl.tensor, at: Place, V: Options) -> gl.tensor:
    """Into (program, segment, decay or what leaves, warp, channel, j)."""
    warp, channel, j = walker.owned(V.N)
    ptr += (gl.program_id(0) * at.sizes.segments + segment).to(gl.int64) * (2 * CHANNELS * V.N)
    return ptr + ((warp * CHANNELS + channel) * (V.N // WARPS) + j)


@gluon.jit
def _cross_segments(
    start: gl.tuple, summaries_ptr: gl.tensor, at: Place, BACK: gl.constexpr, V: Options
) -> tuple:
    """Carries a state from the sequence's start, or an adjoint from its end, to the program's segment."""
    carried, count = walker.stack(start), at.sizes.segments - 1 - at.segment if BACK else at.segment
    for done in range(0, count, _BATCHED):
        for i in gl.static_range(_BATCHED):
            summary = _summary_pointers(
                summaries_ptr, at.sizes.segments - 1 - done - i if BACK else done + i, at, V
            )
            decay = gl.load(summary, done + i < count, 1.0)
            carried = decay * carried + gl.load(summary + CHANNELS * V.N, done + i < count, 0.0)
    return walker.unstack(carried)


@gluon.jit
def _load_saved(ptr: gl.tensor, plane: gl.tensor, at: Place, chunk: gl.tensor, V: Options) -> gl.tensor:
    pointers, kept = saved_pointers(ptr, plane, at, chunk, V)
    return gl.load(pointers, kept, 0.0)


@gluon.jit
def _last_adjoints(given: gl.tensor, primed: gl.tensor, at: Place, V: Options) -> tuple:
    if given.d_last_state is None:
        return _zeros(V)
    else:
        pointers, real = state_pointers(given.d_last_state, first_row(at), 1, at, V)
        return walker.unstack(gl.load(pointers, real & (primed != 0), 0.0))


@gluon.jit
def _zeros(V: Options) -> tuple:
    return (gl.zeros((WARPS, CHANNELS), gl.float32, WALKER),) * (V.N // WARPS)
