"""SS2D with one state. A program takes a block of channels along one direction of a few images.

The images follow each other, each padded to whole runs, and x and dy are zero in the padding. A strip's
steps come from a matrix product, whose accumulator gives a lane columns 8 j + 2 q + b for each j and b. So
shared memory holds step 2 j + b of run q in that place, and the accumulator is a tile of strip.py as it is.
The projection is cut into *chunks* of 16 columns, which is what one product takes.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from fastcrop.triton_kernels.common import LOG2_E
from fastcrop.triton_kernels.recurrence import decay_rate, softplus
from fastcrop.triton_kernels.ss2d.arguments import Inputs
from fastcrop.triton_kernels.tuned.common import indices, narrow, opaque, widen
from fastcrop.triton_kernels.tuned.one_state.strip import (
    as_tile,
    enter_runs,
    gradients,
    join_channels,
    split_channels,
    state_gradients,
    states,
    tile_layout,
)
from fastcrop.triton_kernels.tuned.products import (
    accumulate,
    accumulator,
    operand,
    pieces,
    product,
    share,
    swizzled,
)

_RUN_TIME = ["batch", "H", "W", "images"]


class Sizes(NamedTuple):
    """What a kernel is compiled for. The batch and the map's size are not among them."""

    D: Any
    R: Any
    P: Any
    CHANNELS: Any  # in a block: 16 for each warp
    RUN: Any


class Route(NamedTuple):
    """A program's work. Step s of an image is at pixel origin + s * stride - s // H * rewind."""

    block: Any
    direction: Any
    group: Any  # of images
    first_pixel: Any
    first_run: Any  # among those of every direction and image
    length: Any  # of an image
    image_runs: Any
    runs: Any  # of all its images
    origin: Any
    stride: Any
    rewind: Any
    per_H: Any  # reciprocals, for `_divide`
    per_image_runs: Any


@gluon.jit
def _plan_route(batch: gl.tensor, H: gl.tensor, W: gl.tensor, images: gl.tensor, S: Sizes) -> Route:
    BLOCKS: gl.constexpr = (S.D + S.CHANNELS - 1) // S.CHANNELS
    program = gl.program_id(0).to(gl.uint32)
    block, direction = (program % BLOCKS).to(gl.int32), (program // BLOCKS % 4).to(gl.int32)
    group = (program // (4 * BLOCKS)).to(gl.int32)
    length, first = H * W, group * images
    image_runs = (length + S.RUN - 1) // S.RUN
    by_column, reverse = direction & 1, direction >> 1
    sign = 1 - 2 * reverse
    return Route(
        block,
        direction,
        group,
        first.to(gl.int64) * length,
        (direction.to(gl.int64) * batch + first) * image_runs,
        length,
        image_runs,
        gl.minimum(images, batch - first) * image_runs,
        reverse * (length - 1),
        sign * (1 + by_column * (W - 1)),
        sign * by_column * (length - 1),
        0xFFFFFFFF // H.to(gl.uint32),
        0xFFFFFFFF // image_runs.to(gl.uint32),
    )


@gluon.jit
def _divide(value: gl.tensor, reciprocal: gl.tensor) -> gl.tensor:
    """Exact while the value times the divisor is below 2^31."""
    return gl.umulhi((value + 1).to(gl.uint32), reciprocal).to(gl.int32)


@gluon.jit
def _locate_runs(run: gl.tensor, route: Route) -> tuple:
    """Each run's image, its number within that, and whether it exists."""
    image = _divide(run, route.per_image_runs)
    return image, run - image * route.image_runs, run.to(gl.uint32) < route.runs.to(gl.uint32)


@gluon.constexpr_function
def _by_rows(width: int, dtype: gl.dtype, channels: int) -> gl.BlockedLayout:
    """Four lanes share a row whatever its width, so that a thread finds its pixels once for all arrays."""
    return gl.BlockedLayout(
        [1, min(128 // dtype.primitive_bitwidth, width // 4)], [8, 4], [channels // 16, 1], [1, 0]
    )


@gluon.jit
def _pixels(strip: gl.tensor, route: Route, S: Sizes) -> gl.tensor:
    """The pixel of each row of a strip in shared memory, or -1."""
    row = gl.arange(0, 4 * S.RUN, gl.SliceLayout(1, _by_rows(16, gl.float32, S.CHANNELS)))
    image, run, real = _locate_runs(strip * 4 + (row >> 1 & 3), route)
    step = run * S.RUN + ((row >> 3) * 2 + (row & 1))
    pixel = (
        image * route.length + route.origin + step * route.stride - _divide(step, route.per_H) * route.rewind
    )
    return gl.where(real & (step < route.length), pixel, -1)


@gluon.jit
def _rows(
    ptr: gl.tensor,
    pixels: gl.tensor,
    STRIDE: gl.constexpr,
    WIDTH: gl.constexpr,
    real_width: gl.tensor,
    S: Sizes,
) -> tuple:
    """Pointers and mask for WIDTH numbers of each pixel."""
    LAYOUT: gl.constexpr = _by_rows(WIDTH, ptr.dtype.element_ty, S.CHANNELS)
    pixel = gl.convert_layout(pixels, gl.SliceLayout(1, LAYOUT), assert_trivial=True)[:, None]
    column = gl.arange(0, WIDTH, gl.SliceLayout(0, LAYOUT))[None, :]
    return ptr + column + pixel * STRIDE, (pixel >= 0) & (column < real_width)


@gluon.jit
def _map_rows(ptr: gl.tensor, pixels: gl.tensor, route: Route, S: Sizes) -> tuple:
    """`_rows` for the block's channels of an array shaped like x."""
    first = route.block * S.CHANNELS
    real_width = S.CHANNELS if S.D % S.CHANNELS == 0 else S.D - first
    return _rows(ptr + (route.first_pixel * S.D + first), pixels, S.D, S.CHANNELS, real_width, S)


@gluon.jit
def _chunk_rows(ptr: gl.tensor, pixels: gl.tensor, route: Route, CHUNK: gl.constexpr, S: Sizes) -> tuple:
    """`_rows` for one chunk of an array shaped like the projection."""
    ptr += (route.first_pixel * 4 + route.direction) * S.P
    pointers, mask = _rows(ptr, pixels, 4 * S.P, 16, S.P - 16 * CHUNK, S)
    return pointers + 16 * CHUNK, mask


@gluon.jit
def _double_buffer(ptr: gl.tensor, WIDTH: gl.constexpr, S: Sizes) -> gl.shared_memory_descriptor:
    DTYPE: gl.constexpr = ptr.dtype.element_ty
    return gl.allocate_shared_memory(DTYPE, [2, 4 * S.RUN, WIDTH], swizzled(WIDTH, DTYPE))


@gluon.jit
def _buffers(maps: gl.tuple, projection: gl.tensor, S: Sizes) -> tuple:
    chunks = ()  # type: tuple
    for _ in gl.static_range((S.P + 15) // 16):
        chunks += (_double_buffer(projection, 16, S),)
    return [_double_buffer(ptr, S.CHANNELS, S) for ptr in maps], chunks


@gluon.jit
def _fetch(
    buffers: gl.tuple,
    slot: gl.tensor,
    maps: gl.tuple,
    projection: gl.tensor,
    strip: gl.tensor,
    route: Route,
    S: Sizes,
) -> gl.tensor:
    """Starts to copy a strip of each map and of the projection, and returns its pixels."""
    pixels = _pixels(strip, route, S)
    for i in gl.static_range(len(maps)):
        pointers, mask = _map_rows(maps[i], pixels, route, S)
        async_copy.async_copy_global_to_shared(buffers[0][i].index(slot), pointers, mask)
    for i in gl.static_range(len(buffers[1])):
        pointers, mask = _chunk_rows(projection, pixels, route, i, S)
        async_copy.async_copy_global_to_shared(buffers[1][i].index(slot), pointers, mask)
    async_copy.commit_group()
    return pixels


@gluon.jit
def _in_step_order(columns: gl.tensor) -> gl.tensor:
    CHANNELS: gl.constexpr = columns.shape[0]
    STEPS: gl.constexpr = columns.shape[1]
    return as_tile(columns.reshape(CHANNELS, STEPS // 8, 4, 2).permute(0, 2, 1, 3).reshape(CHANNELS, STEPS))


@gluon.jit
def _in_column_order(tile: gl.tensor) -> gl.tensor:
    CHANNELS: gl.constexpr = tile.shape[0]
    STEPS: gl.constexpr = tile.shape[1]
    columns = tile.reshape(CHANNELS, 4, STEPS // 8, 2).permute(0, 2, 1, 3).reshape(CHANNELS, STEPS)
    return gl.convert_layout(columns, accumulator(CHANNELS, CHANNELS // 16), assert_trivial=True)


@gluon.jit
def _read_tile(buffer: gl.shared_memory_descriptor, S: Sizes) -> gl.tensor:
    return _in_step_order(widen(buffer.permute((1, 0)).load(accumulator(S.CHANNELS, S.CHANNELS // 16))))


@gluon.constexpr_function
def _outgoing(steps: int, channels: int, dtype: gl.dtype) -> Any:
    """How a tile waits to be read by rows. In 16 bits its steps stay neighbours, since before sm_90 only
    reading can transpose. The swizzle keeps the writers and the readers clear of bank conflicts."""
    if dtype == gl.float32:
        return swizzled(channels, dtype)
    across = [[8, 1], [16, 2], [32, 4], [16, 8], [32, 16], [0, 32]][: channels.bit_length() - 1]
    return gl.SharedLinearLayout([[1 << bit, 0] for bit in range(steps.bit_length() - 1)] + across)


@gluon.jit
def _write_tile(ptr: gl.tensor, tile: gl.tensor, pixels: gl.tensor, route: Route, S: Sizes) -> None:
    DTYPE: gl.constexpr = ptr.dtype.element_ty
    rows = narrow(_in_column_order(tile), DTYPE).permute(1, 0)
    shared = gl.allocate_shared_memory(DTYPE, rows.shape, _outgoing(4 * S.RUN, S.CHANNELS, DTYPE), rows)
    pointers, mask = _map_rows(ptr, pixels, route, S)
    gl.store(pointers, shared.load(pointers.type.layout), mask)


@gluon.jit
def _channels(route: Route, COLUMNS: gl.constexpr, LAYOUT: gl.constexpr, S: Sizes) -> tuple:
    """The block's rows in a (direction, channel) array, whether they exist, and some columns."""
    channel, column = indices(S.CHANNELS, COLUMNS, LAYOUT)
    channel += route.block * S.CHANNELS
    return route.direction * S.D + channel, (channel < S.D) | (S.D % S.CHANNELS == 0), column


@gluon.jit
def _load_parameters(inputs: Inputs, route: Route, S: Sizes) -> tuple:
    """The step's weights as shared pieces of each chunk, its bias, the decay's rate and the skip."""
    row, real, rank = _channels(route, 16, _by_rows(16, gl.float32, S.CHANNELS), S)
    weights = ()  # type: tuple
    for first in gl.static_range(0, S.R, 16):
        values = gl.load(inputs.dt_weight + (row * S.R + rank) + first, real & (rank < S.R - first), 0.0)
        weights += ([share(piece) for piece in pieces(values, inputs.x.dtype.element_ty, 3)],)
    row, real, _ = _channels(route, 1, accumulator(S.CHANNELS, S.CHANNELS // 16), S)
    bias = gl.load(inputs.dt_bias + row, real, 0.0)
    row, real, _ = _channels(route, 1, tile_layout(S.CHANNELS, S.RUN), S)
    rate = decay_rate(-gl.exp(gl.load(inputs.A_logs + row, real, 0.0)))
    return weights, bias, rate, gl.load(inputs.Ds + row, real, 0.0)


@gluon.jit
def _shared_pieces(chunk: gl.shared_memory_descriptor, S: Sizes) -> gl.tuple:
    if chunk.dtype != gl.float32:
        return (chunk,)
    else:
        return [
            share(piece) for piece in pieces(chunk.load(_by_rows(16, gl.float32, S.CHANNELS)), gl.float32, 3)
        ]


@gluon.jit
def _selector(CHUNK: gl.constexpr, DTYPE: gl.constexpr, LAYOUT: gl.constexpr, S: Sizes) -> tuple:
    """Ones that pair each lane's first channel with B's column, and its second with C's."""
    channel, column = indices(S.CHANNELS, 16, LAYOUT)
    return (gl.where(column == S.R - 16 * CHUNK + (channel >> 3 & 1), 1.0, 0.0).to(DTYPE),)


@gluon.jit
def _project(chunks: gl.tuple, weights: gl.tuple, bias: gl.tensor, S: Sizes) -> tuple:
    """Tiles of the step before its softplus, of B and of C."""
    LAYOUT: gl.constexpr = accumulator(S.CHANNELS, S.CHANNELS // 16)
    z, BC = (
        bias.broadcast_to(S.CHANNELS, 4 * S.RUN),
        gl.full((S.CHANNELS, 4 * S.RUN), 0.0, gl.float32, LAYOUT),
    )
    for i in gl.static_range(len(chunks)):
        right = [piece.permute((1, 0)).load(operand(1, LAYOUT)) for piece in chunks[i]]
        if i < len(weights):
            z = product([piece.load(operand(0, LAYOUT)) for piece in weights[i]], right, z)
        if i >= S.R // 16:
            BC = product(_selector(i, right[0].dtype, operand(0, LAYOUT), S), right, BC)
    B, C = split_channels(_in_step_order(BC))
    return _in_step_order(z), join_channels(B, B), join_channels(C, C)


@gluon.jit
def _run_states(states_ptr: gl.tensor, strip: gl.tensor, route: Route, S: Sizes) -> tuple:
    """Pointers and mask for the states that enter a strip's runs, and each run's number in its image."""
    row, real_channel, run = _channels(route, 4, tile_layout(S.CHANNELS, 1), S)
    run += strip * 4
    _, number, real = _locate_runs(run, route)
    return (
        states_ptr + (route.first_run - route.direction) * S.D + row + run * S.D,
        real & real_channel,
        number,
    )


@gluon.jit(do_not_specialize=[*_RUN_TIME, "keep"])
def one_state_ss2d_forward(
    inputs: Inputs,
    planes_ptr: gl.tensor,
    states_ptr: gl.tensor,
    keep: gl.tensor,
    batch: gl.tensor,
    H: gl.tensor,
    W: gl.tensor,
    images: gl.tensor,
    S: Sizes,
) -> None:
    route, maps = _plan_route(batch, H, W, images, S), (inputs.x,)
    buffers = _buffers(maps, inputs.projection, S)
    pixels = _fetch(buffers, 0, maps, inputs.projection, 0, route, S)
    weights, bias, rate, skip = _load_parameters(inputs, route, S)
    planes_ptr += route.direction.to(gl.int64) * batch * route.length * S.D
    DTYPE: gl.constexpr = inputs.x.dtype.element_ty
    carry = gl.full((S.CHANNELS, 4), 0.0, gl.float32, tile_layout(S.CHANNELS, 1))
    for done in range((route.runs + 3) >> 2):
        strip, slot = opaque(done), done & 1
        async_copy.wait_group(0)
        next_pixels = _fetch(buffers, 1 - slot, maps, inputs.projection, strip + 1, route, S)
        z, B, C = _project([_shared_pieces(chunk.index(slot), S) for chunk in buffers[1]], weights, bias, S)
        dt, x = (
            softplus(z, DTYPE.is_fp32(), DTYPE.is_bf16())[0],
            _read_tile(buffers[0][0].index(slot), S),
        )
        decays, drives = gl.exp2(dt * rate), dt * (x * B)

        pointers, real, number = _run_states(states_ptr, strip, route, S)
        h, carry = enter_runs(decays, drives, carry, number == 0)
        gl.store(pointers, h, real & (keep != 0))
        _write_tile(planes_ptr, skip * x + C * states(decays, drives, h), pixels, route, S)
        pixels = next_pixels
    async_copy.wait_group(0)


@gluon.jit(do_not_specialize=_RUN_TIME)
def one_state_ss2d_backward(
    inputs: Inputs,
    dy_ptr: gl.tensor,
    states_ptr: gl.tensor,
    partials: Inputs,
    batch: gl.tensor,
    H: gl.tensor,
    W: gl.tensor,
    images: gl.tensor,
    S: Sizes,
) -> None:
    """The partial sums are for each direction (x), block (the projection) or group of images (the rest)."""
    DTYPE: gl.constexpr = inputs.x.dtype.element_ty
    LAYOUT: gl.constexpr = accumulator(S.CHANNELS, S.CHANNELS // 16)
    route, maps = _plan_route(batch, H, W, images, S), (inputs.x, dy_ptr)
    buffers, strips = _buffers(maps, inputs.projection, S), (route.runs + 3) >> 2
    pixels = _fetch(buffers, 0, maps, inputs.projection, strips - 1, route, S)
    weights, bias, rate, skip = _load_parameters(inputs, route, S)
    all_pixels = batch.to(gl.int64) * route.length
    dx_ptr = partials.x + route.direction * all_pixels * S.D
    d_projection_ptr = partials.projection + route.block * all_pixels * (4 * S.P)

    carry = gl.full((S.CHANNELS, 4), 0.0, gl.float32, tile_layout(S.CHANNELS, 1))
    dA, d_skip, d_bias = carry, carry, gl.full((S.CHANNELS, 8), 0.0, gl.float32, LAYOUT)
    d_weights = [gl.full((S.CHANNELS, 16), 0.0, gl.float32, LAYOUT) for _weight in weights]
    for done in range(strips):
        strip, slot = opaque(strips - 1 - done), done & 1
        async_copy.wait_group(0)
        next_pixels = _fetch(buffers, 1 - slot, maps, inputs.projection, strip - 1, route, S)
        pointers, real, number = _run_states(states_ptr, strip, route, S)
        h = gl.load(pointers, real, 0.0)
        chunks = [_shared_pieces(chunk.index(slot), S) for chunk in buffers[1]]
        z, B, C = _project(chunks, weights, bias, S)
        dt, slope = softplus(z, DTYPE.is_fp32(), DTYPE.is_bf16())
        if S.R > 32 and DTYPE.is_bf16():  # frees the registers that a third chunk's sums need
            slope = narrow(slope, DTYPE)
        decays, dy = gl.exp2(dt * rate), _read_tile(buffers[0][1].index(slot), S)
        g, carry = state_gradients(decays, dy * C, carry, number == route.image_runs - 1)

        x = _read_tile(buffers[0][0].index(slot), S)
        d_dt, dx, dBC, dA, d_skip = gradients(g, dt, decays, rate, x, B, dy, h, dA, d_skip)
        _write_tile(dx_ptr, dx + skip * dy, pixels, route, S)  # first, which frees its registers
        dz = pieces(_in_column_order(d_dt * slope.to(gl.float32)), DTYPE, 2)
        shared_dz = [share(piece) for piece in dz]
        shared_dBC = [share(piece) for piece in pieces(_in_column_order(dBC), DTYPE, 2)]
        d_weights, d_bias = _add_step_gradients(dz, chunks, d_weights, d_bias)
        _write_d_projection(d_projection_ptr, shared_dz, shared_dBC, weights, pixels, route, S)
        pixels = next_pixels
    async_copy.wait_group(0)

    first = route.group.to(gl.int64) * (4 * S.D)
    row, real, rank = _channels(route, 16, LAYOUT, S)
    for i in gl.static_range(len(d_weights)):
        pointers = partials.dt_weight + first * S.R + (row * S.R + rank) + 16 * i
        gl.store(pointers, d_weights[i], real & (rank < S.R - 16 * i))
    row, real, column = _channels(route, 8, LAYOUT, S)
    gl.store(partials.dt_bias + first + row + column, d_bias, real & (column == 0))
    row, real, _column = _channels(route, 1, tile_layout(S.CHANNELS, 1), S)
    A = gl.convert_layout(rate, row.type.layout, assert_trivial=True) * (1 / LOG2_E)
    gl.store(partials.A_logs + first + row, gl.sum(dA, 1, keep_dims=True) * A, real)
    gl.store(partials.Ds + first + row, gl.sum(d_skip, 1, keep_dims=True), real)


@gluon.jit
def _add_step_gradients(dz: gl.tuple, chunks: gl.tuple, d_weights: gl.tuple, d_bias: gl.tensor) -> tuple:
    LAYOUT: gl.constexpr = d_bias.type.layout
    left = [gl.convert_layout(piece, operand(0, LAYOUT), assert_trivial=True) for piece in dz]
    sums = ()  # type: tuple
    for i in gl.static_range(len(d_weights)):
        right = [piece.load(operand(1, LAYOUT)) for piece in chunks[i][: len(dz)]]
        sums += (accumulate(left, right, d_weights[i]),)
    ones = gl.full((dz[0].shape[1], 8), 1.0, dz[0].dtype, operand(1, LAYOUT))
    return sums, accumulate(left, (ones,), d_bias)


@gluon.jit
def _write_d_projection(
    ptr: gl.tensor,
    shared_dz: gl.tuple,
    shared_dBC: gl.tuple,
    weights: gl.tuple,
    pixels: gl.tensor,
    route: Route,
    S: Sizes,
) -> None:
    """Sums over the block's channels. Here the warps divide the steps among them."""
    LAYOUT: gl.constexpr = accumulator(4 * S.RUN, S.CHANNELS // 16)
    dz = [piece.permute((1, 0)).load(operand(0, LAYOUT)) for piece in shared_dz]
    dBC = [piece.permute((1, 0)).load(operand(0, LAYOUT)) for piece in shared_dBC]
    totals = ()  # type: tuple
    for i in gl.static_range((S.P + 15) // 16):
        total = gl.full((4 * S.RUN, 16), 0.0, gl.float32, LAYOUT)
        if i < len(weights):
            total = product(dz, [piece.load(operand(1, LAYOUT)) for piece in weights[i][: len(dz)]], total)
        if i >= S.R // 16:
            total = product(dBC, _selector(i, dBC[0].dtype, operand(1, LAYOUT), S), total)
        totals += (narrow(total, ptr.dtype.element_ty),)
    shared = [share(total) for total in totals]
    for i in gl.static_range(len(shared)):
        pointers, mask = _chunk_rows(ptr, pixels, route, i, S)
        gl.store(pointers, shared[i].load(pointers.type.layout), mask)
