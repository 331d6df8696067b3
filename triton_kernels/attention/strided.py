"""Handing a (batch, heads, rows, columns) tensor of any strides to a kernel.

Triton compiles again when an integer argument becomes, or stops being, 1 or a multiple of 16, and
strides change with the lengths. So strides travel as odd numbers, and what vector loads need to know
as constants: a unit that divides the outer strides, and a 1 for a column stride of 1.
"""

import math
from functools import lru_cache
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from fastcrop.triton_kernels.common import disguise, reveal


def strided(tensor: Tensor | None, *, rows_are_vectors: bool = True) -> tuple[Any, ...] | None:
    """The kernel argument for `tensor`, which is broadcast along dimensions of size 1.

    Without `rows_are_vectors` the last size is a length, so nothing may be assumed about it.
    """
    return None if tensor is None else (tensor, *_encode(tensor.shape, tensor.stride(), rows_are_vectors))


@lru_cache(maxsize=1024)
def _encode(shape: tuple[int, ...], strides: tuple[int, ...], rows_are_vectors: bool) -> tuple[Any, ...]:
    *outer, column = (stride if size > 1 else 0 for size, stride in zip(shape, strides, strict=True))
    unit = math.gcd(16, shape[-1], *outer) if rows_are_vectors else 1
    return *(disguise(stride // unit) for stride in outer), column * 2 - 1, tl.constexpr(unit)


@triton.jit
def pointers(tensor: tl.tuple, head: tl.tuple, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """Addresses within one head, a (batch, head) pair of int64. `rows` and `columns` broadcast."""
    start = tensor[0] + (head[0] * reveal(tensor[1]) + head[1] * reveal(tensor[2])) * tensor[5]
    row_offsets = rows.to(tl.int64) * reveal(tensor[3]) * tensor[5]
    return start + row_offsets + columns.to(tl.int64) * ((tensor[4] + 1) // 2)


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
