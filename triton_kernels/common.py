"""Device helpers shared by the kernels."""

from collections.abc import Iterator
from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import is_hip

LOG2_E = tl.constexpr(1.4426950408889634)
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)

if INTERPRETED:

    def steps(count: Any, **_: Any) -> Iterator[Any]:
        """`tl.range`, whose run-time bound Triton 3.6's interpreter cannot read under NumPy 2.4."""
        return (tl.full((), i, tl.int32) for i in range(count.handle.data.item()))
else:
    steps = tl.range


def ceil_div(size: int, unit: int) -> int:
    return -(-size // unit)  # triton.cdiv costs microseconds on the host


def aligned(tensor: Tensor) -> Tensor:
    """A contiguous tensor, copied if it does not start on 16 bytes, as asynchronous copies need."""
    return tensor.clone() if tensor.data_ptr() % 16 else tensor


def disguise(stride: int) -> int:
    """Triton compiles again when an integer in a tuple becomes 1 or a multiple of 16, but not for these."""
    return 2 * stride + 3


@triton.jit
def reveal(stride: tl.tensor) -> tl.tensor:
    return ((stride >> 1) - 1).to(tl.int64)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, acc: tl.tensor = None) -> tl.tensor:
    """acc + a @ b in fp32, as exact as the operands' dtype."""
    if INTERPRETED:  # the interpreter's bf16 product is silently wrong
        return tl.dot(a.to(tl.float32), b.to(tl.float32), acc, input_precision="ieee")
    elif a.dtype != tl.float32 or is_hip():
        return tl.dot(a, b, acc)
    else:  # NVIDIA's default is one TF32 product, with an error near 1e-3
        return tl.dot(a, b, acc, input_precision="tf32x3")
