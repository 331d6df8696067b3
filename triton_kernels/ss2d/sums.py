"""The kernels around every family's scan: packing the projection's matrix, and adding up partial sums.

Partial sums are added in a fixed order, so unlike atomics they repeat bit for bit.
"""

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from fastcrop.triton_kernels.common import dot, reveal, steps

CHUNK = tl.constexpr(1024)  # numbers of a parameter that one program takes


@triton.jit(do_not_specialize=["used", "padded"])
def ss2d_pack(
    weight_ptr: tl.tensor, matrix_ptr: tl.tensor, used: tl.tensor, padded: tl.tensor, UNIT: tl.constexpr
) -> None:
    """Casts each direction's `used` units of x_proj_weight, and appends zeros to make `padded`."""
    direction, i = tl.program_id(1), tl.program_id(0) * CHUNK + tl.arange(0, CHUNK)
    values = tl.load(weight_ptr + direction * used * UNIT + i, i < used * UNIT, 0.0)
    tl.store(matrix_ptr + direction * padded * UNIT + i, values, i < padded * UNIT)


@triton.jit(do_not_specialize=["rows"])
def ss2d_sum(
    parts_ptr: tl.tensor,
    total_ptr: tl.tensor,
    rows: tl.tensor,
    PARTS: tl.constexpr,
    WIDTH: tl.constexpr,
    USED: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
) -> None:
    """(PARTS, rows, WIDTH) to (rows, WIDTH), with zeros after the first USED columns."""
    first = tl.program_id(0).to(tl.int64) * BLOCK_ROWS
    row, column = tl.arange(0, BLOCK_ROWS)[:, None], tl.arange(0, BLOCK_WIDTH)[None, :]
    inside = (row < tl.minimum(rows - first, BLOCK_ROWS).to(tl.int32)) & (column < WIDTH)
    offsets = row * WIDTH + column
    total = _sum_parts(parts_ptr + first * WIDTH, offsets, inside, rows.to(tl.int64) * WIDTH, PARTS, 3)
    tl.store(total_ptr + first * WIDTH + offsets, tl.where(column < USED, total, 0.0), inside)


@triton.jit
def _sum_parts(
    ptr: tl.tensor,
    offsets: tl.tensor,
    mask: tl.tensor,
    stride: tl.tensor,
    parts: tl.tensor,
    UNROLL: tl.constexpr,
) -> tl.tensor:
    total = tl.load(ptr + offsets, mask).to(tl.float32)
    for part in steps(tl.full((), 0, tl.int32) + (parts - 1), num_stages=1, loop_unroll_factor=UNROLL):
        total += tl.load(ptr + (part + 1) * stride + offsets, mask).to(tl.float32)
    return total


@triton.jit(do_not_specialize=["pixels"])
def ss2d_finish(
    partials: tl.tuple,
    gradients: tl.tuple,
    parts: tl.tuple,
    d_projection_ptr: tl.tensor,
    matrix_ptr: tl.tensor,
    pixels: tl.tensor,
    CHUNKS: tl.constexpr,
    PLANES: tl.constexpr,
    D: tl.constexpr,
    R: tl.constexpr,
    N: tl.constexpr,
    P: tl.constexpr,
    BLOCK_PIXELS: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """Every gradient, from `partials` in the same order. x_proj_weight's is whole, but still padded.

    The first CHUNKS programs each take a chunk of a parameter, and the rest a tile of dx. `parts` holds
    the last four partials' disguised counts.
    """
    USED: tl.constexpr = R + 2 * N
    MATRIX_CHUNKS: tl.constexpr = (4 * USED * D + CHUNK - 1) // CHUNK
    program = tl.program_id(0)
    if program < MATRIX_CHUNKS:
        i = program * CHUNK + tl.arange(0, CHUNK)
        padded, inside = i + i // (USED * D) * ((P - USED) * D), i < 4 * USED * D
        tl.store(gradients[1] + i, tl.load(partials[1] + padded, inside), inside)
    elif program < CHUNKS:
        _sum_parameters(partials[2:], gradients[2:], parts, program - MATRIX_CHUNKS, D, R, N)
    else:
        BLOCKS: tl.constexpr = (D + BLOCK_D - 1) // BLOCK_D
        first = ((program - CHUNKS) // BLOCKS).to(tl.int64) * BLOCK_PIXELS
        pixel = tl.arange(0, BLOCK_PIXELS)[:, None]
        channel = (program - CHUNKS) % BLOCKS * BLOCK_D + tl.arange(0, BLOCK_D)[None, :]
        real_pixel = pixel < tl.minimum(pixels - first, BLOCK_PIXELS).to(tl.int32)
        real_channel = (channel < D) | (D % BLOCK_D == 0)

        dx = tl.zeros((BLOCK_PIXELS, BLOCK_D), tl.float32)
        for start in tl.range(0, 4 * P, 32, num_stages=2):
            k = start + tl.arange(0, 32)
            real_k = (k < 4 * P) | (P % 8 == 0)
            rows = d_projection_ptr + first * (4 * P) + pixel * (4 * P) + k[None, :]
            matrix = tl.load(matrix_ptr + k[:, None] * D + channel, real_k[:, None] & real_channel, 0.0)
            dx = _product(tl.load(rows, real_pixel & real_k[None, :], 0.0), matrix, dx)

        offsets, real = pixel * D + channel, real_pixel & real_channel
        planes = _sum_parts(partials[0] + first * D, offsets, real, pixels.to(tl.int64) * D, PLANES, 3)
        tl.store(gradients[0] + first * D + offsets, planes + dx, real)


@triton.jit
def _product(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    """For fp32, three bf16 products err by 3e-6, at half the cost of three in TF32."""
    if a.dtype.is_fp32() and cuda_capability_geq(8, 0):
        return tl.dot(a, b, total, input_precision="bf16x3")
    else:
        return dot(a, b, total)


@triton.jit
def _sum_parameters(
    partials: tl.tuple,
    gradients: tl.tuple,
    parts: tl.tuple,
    chunk: tl.tensor,
    D: tl.constexpr,
    R: tl.constexpr,
    N: tl.constexpr,
) -> None:
    """Finds the chunk's parameter first, so that the loop is compiled only once."""
    partial, gradient, count, size = partials[0], gradients[0], parts[0], tl.full((), 4 * D * R, tl.int32)
    for later in tl.static_range(1, 4):
        if chunk * CHUNK >= size:
            chunk -= tl.cdiv(size, CHUNK)
            partial, gradient, count = partials[later], gradients[later], parts[later]
            size = tl.full((), 4 * D * (N if later == 2 else 1), tl.int32)
    i = chunk * CHUNK + tl.arange(0, CHUNK)
    total = _sum_parts(partial, i, i < size, size.to(tl.int64), reveal(count).to(tl.int32), 8)
    tl.store(gradient + i, total, i < size)
