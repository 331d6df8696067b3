"""Handing a (batch, heads, rows, columns) tensor of any strides to a kernel.

Triton compiles again when an integer argument becomes, or stops being, 1 or a multiple of 16, and
strides change with the lengths. So strides travel as odd numbers, and what vector loads need to know
as constants: a unit that divides the outer strides, and a 1 for a column stride of 1.
"""

import math
from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl

from fastcrop.triton_kernels.common import disguise, reveal


def layout(shape: Sequence[int], strides: Sequence[int], *, rows_are_vectors: bool = True) -> tuple[Any, ...]:
    """Kernels take a tensor as its address and this. It is broadcast along dimensions of size 1.

    Without `rows_are_vectors` the last size is a length, so nothing may be assumed about it.
    """
    *outer, column = (stride if size > 1 else 0 for size, stride in zip(shape, strides, strict=True))
    unit = math.gcd(16, shape[-1], *outer) if rows_are_vectors else 1
    return *(disguise(stride // unit) for stride in outer), column * 2 - 1, tl.constexpr(unit)


@triton.jit
def pointers(tensor: tl.tuple, head: tl.tuple, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """Addresses within one head, a (batch, head) pair of int64. `rows` and `columns` broadcast."""
    start, strides = tensor
    image_stride, head_stride, row_stride, column_stride, unit = strides
    start += (head[0] * reveal(image_stride) + head[1] * reveal(head_stride)) * unit
    row_offsets = rows.to(tl.int64) * reveal(row_stride) * unit
    return start + row_offsets + columns.to(tl.int64) * ((column_stride + 1) // 2)


@triton.constexpr_function
def padded(size: int) -> int:
    """The width of a tile that holds `size` columns and that `tl.dot` accepts."""
    return max(16, 1 << (size - 1).bit_length())


@triton.jit
def _tile(tensor: tl.tuple, head: tl.tuple, rows: tl.tensor, length: tl.tensor, SIZE: tl.constexpr) -> tuple:
    columns = tl.arange(0, padded(SIZE))[None, :]
    return pointers(tensor, head, rows[:, None], columns), (rows[:, None] < length) & (columns < SIZE)


@triton.jit
def load_rows(
    tensor: tl.tuple, head: tl.tuple, rows: tl.tensor, length: tl.tensor, SIZE: tl.constexpr
) -> tl.tensor:
    addresses, inside = _tile(tensor, head, rows, length, SIZE)
    return tl.load(addresses, mask=inside, other=0.0)


@triton.jit
def store_rows(
    tensor: tl.tuple,
    head: tl.tuple,
    rows: tl.tensor,
    length: tl.tensor,
    SIZE: tl.constexpr,
    values: tl.tensor,
) -> None:
    addresses, inside = _tile(tensor, head, rows, length, SIZE)
    tl.store(addresses, values.to(addresses.dtype.element_ty), mask=inside)
