"""The selective scan with one state. A program takes 32 channels of one group through the whole sequence."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from fastcrop.triton_kernels.activations import silu
from fastcrop.triton_kernels.common import reveal
from fastcrop.triton_kernels.recurrence import decay_rate, softplus, softplus_slope
from fastcrop.triton_kernels.selective_scan.arguments import CHUNK, PLANES
from fastcrop.triton_kernels.tuned.common import indices, narrow, opaque, widen
from fastcrop.triton_kernels.tuned.one_state.strip import (
    as_tile,
    enter_runs,
    gradients,
    state_gradients,
    states,
    tile_layout,
)

assert PLANES == 4  # a strip is a chunk, and each of its runs starts a plane of checkpoints
CHANNELS, STEPS, RUN = gl.constexpr(32), gl.constexpr(CHUNK), gl.constexpr(CHUNK // PLANES)

_TILE, _RUNS = (gl.constexpr(tile_layout(CHANNELS.value, run)) for run in (RUN.value, 1))
_STEP_EACH = gl.constexpr(gl.BlockedLayout([1], [32], [2], [0]))
# Of the terms that `gradients` returns, one warp has those for B and the other those for C.
_TERMS = gl.constexpr(
    gl.DistributedLinearLayout(
        [[0, 1], [1, 0], [2, 0], [4, 0], [16, 0]],
        [[0, 2], [0, 4], [0, 8], [0, 16], [0, 32]],
        [[8, 0]],
        [],
        [32, 64],
    )
)
_RUN_TIME = ["plane", "width", "groups", "units"]


class Options(NamedTuple):
    ALIGN: Any  # divides the length and the strides
    SOFTPLUS: Any


class Block(NamedTuple):
    """A program's channels."""

    image: Any
    group: Any
    first: Any  # channel
    count: Any  # of those that exist
    first_sequence: Any  # among those of every image
    length: Any


@gluon.jit
def _plan_block(width: gl.tensor, groups: gl.tensor, units: gl.tensor, V: Options) -> Block:
    blocks = (width + CHANNELS - 1) // CHANNELS
    within, sequences = gl.program_id(0) % blocks * CHANNELS, gl.program_id(0) // blocks
    image, group = sequences // groups, sequences % groups
    first_sequence = sequences.to(gl.int64) * width + within
    return Block(image, group, group * width + within, width - within, first_sequence, units * V.ALIGN)


@gluon.jit
def _sequences(ptr: gl.tensor, strides: gl.tuple, index: gl.tensor, block: Block, V: Options) -> tuple:
    """Where an image's channel or group starts, and the distance to the next."""
    stride = reveal(strides[1]) * V.ALIGN
    return ptr + (block.image * (reveal(strides[0]) * V.ALIGN) + index * stride), stride.to(gl.int32)


@gluon.jit
def _contiguous(ptr: gl.tensor, block: Block) -> tuple:
    return ptr + block.first_sequence * block.length, block.length


@gluon.constexpr_function
def _along_steps(dtype: gl.dtype, align: int) -> gl.BlockedLayout:
    """Neighbouring lanes cover at least one sector of memory."""
    vector = min(align, 128 // dtype.primitive_bitwidth)
    across = max(4, 16 // vector)
    return gl.BlockedLayout([1, vector], [32 // across, across], [2, 1], [1, 0])


@gluon.constexpr_function
def _swizzled(dtype: gl.dtype) -> gl.SwizzledSharedLayout:
    return gl.SwizzledSharedLayout(128 // dtype.primitive_bitwidth, 1, 8, [1, 0])


@gluon.jit
def _is_inside(step: gl.tensor, block: Block) -> gl.tensor:
    return step.to(gl.uint32) < block.length.to(gl.uint32)


@gluon.jit
def _rows(sequences: gl.tuple, strip: gl.tensor, block: Block, V: Options) -> tuple:
    ptr, stride = sequences
    channel, step = indices(CHANNELS, STEPS, _along_steps(ptr.dtype.element_ty, V.ALIGN))
    pointers = ptr + strip * STEPS + channel * stride + step
    return pointers, (channel < block.count) & _is_inside(strip * STEPS + step, block)


@gluon.jit
def _double_buffer(sequences: gl.tuple) -> gl.shared_memory_descriptor:
    DTYPE: gl.constexpr = sequences[0].dtype.element_ty
    return gl.allocate_shared_memory(DTYPE, [2, CHANNELS, STEPS], _swizzled(DTYPE))


@gluon.jit
def _fetch(
    buffers: gl.tuple,
    slot: gl.tensor,
    inputs: gl.tuple,
    BC: gl.tuple,
    strip: gl.tensor,
    block: Block,
    V: Options,
) -> gl.tuple:
    """Starts to copy a strip of each input, and to load one of B and of C."""
    for i in gl.static_range(len(inputs)):
        pointers, mask = _rows(inputs[i], strip, block, V)
        if V.ALIGN * buffers[i].dtype.primitive_bitwidth >= 32:
            async_copy.async_copy_global_to_shared(buffers[i].index(slot), pointers, mask)
        else:  # too narrow to copy asynchronously
            buffers[i].index(slot).store(gl.load(pointers, mask, 0.0))
    async_copy.commit_group()
    step = strip * STEPS + gl.arange(0, STEPS, _STEP_EACH)
    return [gl.load(ptr + step, _is_inside(step, block), 0.0) for ptr in BC]


@gluon.jit
def _share_steps(values: gl.tensor) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(
        gl.float32, [STEPS], gl.SwizzledSharedLayout(1, 1, 1, [0]), values.to(gl.float32)
    )


@gluon.jit
def _read_steps(shared: gl.shared_memory_descriptor) -> gl.tensor:
    return shared.load(gl.SliceLayout(0, _TILE))[None, :]


@gluon.jit
def _read_tile(buffer: gl.shared_memory_descriptor, slot: gl.tensor) -> gl.tensor:
    return widen(buffer.index(slot).load(_TILE))


@gluon.jit
def _write_tile(ptr: gl.tensor, tile: gl.tensor, strip: gl.tensor, block: Block, V: Options) -> None:
    DTYPE: gl.constexpr = ptr.dtype.element_ty
    shared = gl.allocate_shared_memory(DTYPE, [CHANNELS, STEPS], _swizzled(DTYPE), narrow(tile, DTYPE))
    pointers, mask = _rows(_contiguous(ptr, block), strip, block, V)
    gl.store(pointers, shared.load(pointers.type.layout), mask)


@gluon.jit
def _load_parameter(ptr: gl.tensor, block: Block) -> gl.tensor:
    channel = indices(CHANNELS, 1, _TILE)[0]
    if ptr is None:
        return gl.full((CHANNELS, 1), 0.0, gl.float32, _TILE)
    else:
        return gl.load(ptr + block.first + channel, channel < block.count, 0.0)


@gluon.jit
def _locate_inputs(scan: gl.tuple, strides: gl.tuple, block: Block, V: Options) -> tuple:
    """u, delta and any gate; and B and C."""
    inputs = (
        _sequences(scan.u, strides.u, block.first, block, V),
        _sequences(scan.delta, strides.delta, block.first, block, V),
    )  # type: tuple
    if scan.z is not None:
        inputs += (_sequences(scan.z, strides.z, block.first, block, V),)
    B, C = (
        _sequences(scan.B, strides.B, block.group, block, V),
        _sequences(scan.C, strides.C, block.group, block, V),
    )
    return inputs, (B[0], C[0])


@gluon.jit
def _zero_past_the_end(tile: gl.tensor, strip: gl.tensor, block: Block) -> gl.tensor:
    left = block.length - strip * STEPS
    if left < STEPS:
        tile = gl.where(indices(CHANNELS, STEPS, _TILE)[1] < left, tile, 0.0)
    return tile


@gluon.jit
def _step_size(z: gl.tensor, PRECISE: gl.constexpr, strip: gl.tensor, block: Block, V: Options) -> gl.tensor:
    """Past the end it is zero, which leaves the state and the adjoint alone."""
    if V.SOFTPLUS:
        z = softplus(z, PRECISE)[0]
    return _zero_past_the_end(z, strip, block)


@gluon.jit
def _checkpoints(ptr: gl.tensor, plane: gl.tensor, block: Block) -> tuple:
    """Pointers to the states that enter the first strip's runs, whether they are kept, and the strips."""
    strips = (block.length + STEPS - 1) // STEPS
    channel, run = indices(CHANNELS, 4, _RUNS)
    pointers = ptr + ((block.first_sequence + channel) * strips + run.to(gl.int64) * plane)
    return pointers, (channel < block.count) & ((run == 0) | (plane > 0)), strips


@gluon.jit(do_not_specialize=_RUN_TIME)
def one_state_scan_forward(
    scan: gl.tensor,
    y_ptr: gl.tensor,
    last_state_ptr: gl.tensor,
    checkpoints_ptr: gl.tensor,
    plane: gl.tensor,
    strides: gl.tensor,
    width: gl.tensor,
    groups: gl.tensor,
    units: gl.tensor,
    V: Options,
) -> None:
    """`plane` is the distance between planes of checkpoints, or 0 if there is only one."""
    PRECISE: gl.constexpr = y_ptr.dtype.element_ty.is_fp32()
    block = _plan_block(width, groups, units, V)
    inputs, BC = _locate_inputs(scan, strides, block, V)
    buffers = [_double_buffer(sequences) for sequences in inputs]
    fetched = _fetch(buffers, 0, inputs, BC, 0, block, V)
    rate = decay_rate(_load_parameter(scan.A, block))
    skip, bias = _load_parameter(scan.D, block), _load_parameter(scan.delta_bias, block)
    checkpoints, kept, strips = _checkpoints(checkpoints_ptr, plane, block)
    carry = gl.full((CHANNELS, 4), 0.0, gl.float32, _RUNS)
    for done in range(strips):
        strip, slot = opaque(done), done & 1
        B, C = [_share_steps(values) for values in fetched]
        async_copy.wait_group(0)
        fetched = _fetch(buffers, 1 - slot, inputs, BC, strip + 1, block, V)
        dt = _step_size(_read_tile(buffers[1], slot) + bias, PRECISE, strip, block, V)
        u = _read_tile(buffers[0], slot)
        decays, drives = gl.exp2(dt * rate), dt * (u * _read_steps(B))
        h, carry = enter_runs(decays, drives, carry, False)
        gl.store(checkpoints + strip, h, kept)
        y = skip * u + _read_steps(C) * states(decays, drives, h)
        if scan.z is not None:
            y *= silu(_read_tile(buffers[2], slot))[0]
        _write_tile(y_ptr, y, strip, block, V)
    async_copy.wait_group(0)
    channel, run = indices(CHANNELS, 4, _RUNS)
    gl.store(
        last_state_ptr + block.first_sequence + channel + run, carry, (channel < block.count) & (run == 0)
    )


@gluon.jit(do_not_specialize=[*_RUN_TIME, "has_d_last_state"])
def one_state_scan_backward(
    scan: gl.tensor,
    dy_ptr: gl.tensor,
    d_last_state_ptr: gl.tensor,
    has_d_last_state: gl.tensor,
    checkpoints_ptr: gl.tensor,
    partials: gl.tensor,
    plane: gl.tensor,
    strides: gl.tensor,
    width: gl.tensor,
    groups: gl.tensor,
    units: gl.tensor,
    V: Options,
) -> None:
    """The partial sums are for each block of channels (B and C) or image (the parameters)."""
    PRECISE: gl.constexpr = dy_ptr.dtype.element_ty.is_fp32()
    block = _plan_block(width, groups, units, V)
    inputs, BC = _locate_inputs(scan, strides, block, V)
    inputs += (_sequences(dy_ptr, strides.y, block.first, block, V),)
    buffers = [_double_buffer(sequences) for sequences in inputs]
    checkpoints, real, strips = _checkpoints(checkpoints_ptr, plane, block)
    fetched = _fetch(buffers, 0, inputs, BC, strips - 1, block, V)
    rate = decay_rate(_load_parameter(scan.A, block))
    skip, bias = _load_parameter(scan.D, block), _load_parameter(scan.delta_bias, block)
    channel, run = indices(CHANNELS, 4, _RUNS)
    carry = gl.load(
        d_last_state_ptr + block.first_sequence + channel + 0 * run, real & (has_d_last_state != 0), 0.0
    )
    dA = gl.full((CHANNELS, 4), 0.0, gl.float32, _RUNS)
    d_skip, d_bias = dA, dA
    for done in range(strips):
        strip, slot = opaque(strips - 1 - done), done & 1
        B, C = [_share_steps(values) for values in fetched]
        async_copy.wait_group(0)
        fetched = _fetch(buffers, 1 - slot, inputs, BC, strip - 1, block, V)
        h = gl.load(checkpoints + strip, real & _is_inside(strip * STEPS + run * RUN, block), 0.0)
        delta = _read_tile(buffers[1], slot) + bias
        dt = _step_size(delta, PRECISE, strip, block, V)
        decays, dy = gl.exp2(dt * rate), _read_tile(buffers[-1], slot)
        if scan.z is not None:
            u, gate = _read_tile(buffers[0], slot), silu(_read_tile(buffers[2], slot))
            y = skip * u + _read_steps(C) * states(decays, dt * (u * _read_steps(B)), h)
            dz, dy = dy * y * gate[1], dy * gate[0]
            _write_tile(partials.z, dz, strip, block, V)
        g, carry = state_gradients(decays, dy * _read_steps(C), carry, False)

        u = _read_tile(buffers[0], slot)
        d_dt, du, terms, dA, d_skip = gradients(g, dt, decays, rate, u, _read_steps(B), dy, h, dA, d_skip)
        if V.SOFTPLUS:
            if PRECISE or scan.z is not None:  # registers are too few to keep it
                delta = _read_tile(buffers[1], opaque(slot)) + bias
            d_dt *= softplus_slope(delta, dt)
        d_delta = _zero_past_the_end(d_dt, strip, block)
        d_bias += as_tile(gl.sum(d_delta.reshape(CHANNELS, 4, RUN), 2))
        _write_tile(partials.u, du + skip * dy, strip, block, V)
        _write_tile(partials.delta, d_delta, strip, block, V)
        _write_dB_and_dC(partials.coefficients, terms, strip, block)
    async_copy.wait_group(0)

    dim, sums = width * groups, (dA, d_skip, d_bias)
    pointers = partials.parameters + (block.image.to(gl.int64) * 3 * dim + block.first) + channel
    for i in gl.static_range(3):
        gl.store(pointers + i * dim, gl.sum(sums[i], 1, keep_dims=True), channel < block.count)


@gluon.jit
def _write_dB_and_dC(ptr: gl.tensor, terms: gl.tensor, strip: gl.tensor, block: Block) -> None:
    terms = gl.allocate_shared_memory(gl.float32, [CHANNELS, STEPS], _swizzled(gl.float32), terms).load(
        _TERMS
    )
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 2], [1, 32], [2, 1], [1, 0])
    sums = gl.convert_layout(gl.sum(gl.sum(terms.reshape(2, 2, 8, STEPS), 2), 0), LAYOUT, assert_trivial=True)
    kind, step = indices(2, STEPS, LAYOUT)
    step += strip * STEPS
    gl.store(
        ptr + (gl.program_id(0).to(gl.int64) * 2 + kind) * block.length + step, sums, _is_inside(step, block)
    )
