"""Tiles in shared memory, and matrix products of them that are as exact as the inputs' dtype.

Tensor cores take 16 bits, so an operand is a tuple of *pieces* that add up to it: one for 16-bit inputs, and
for fp32 two or three in bf16, each with eight more bits.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from fastcrop.triton_kernels.tuned.common import narrow, widen


@gluon.constexpr_function
def accumulator(rows: int, warps: int) -> gl.NVMMADistributedLayout:
    down = min(warps, rows // 16)
    return gl.NVMMADistributedLayout([2, 0], [down, warps // down], [16, 8])


@gluon.constexpr_function
def operand(side: int, layout: gl.NVMMADistributedLayout) -> gl.DotOperandLayout:
    return gl.DotOperandLayout(side, layout, 2)


@gluon.constexpr_function
def swizzled(width: int, dtype: gl.dtype) -> gl.SwizzledSharedLayout:
    """Free of bank conflicts, read by rows or as a transposed operand."""
    if dtype == gl.float32:
        return gl.SwizzledSharedLayout(8, 2, min(4, width // 8), [1, 0])
    return gl.SwizzledSharedLayout(8, 64 // width, width // 8, [1, 0])


@gluon.jit
def share(values: gl.tensor) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(
        values.dtype, values.shape, swizzled(values.shape[1], values.dtype), values
    )


@gluon.jit
def pieces(values: gl.tensor, DTYPE: gl.constexpr, FP32_COUNT: gl.constexpr) -> tuple:
    if not DTYPE.is_fp32():
        return (narrow(values, DTYPE),)
    else:
        result = ()  # type: tuple
        for _ in gl.static_range(FP32_COUNT):
            result += (narrow(values, gl.bfloat16),)
            values -= widen(result[-1])
        return result


@gluon.jit
def product(left: gl.tuple, right: gl.tuple, total: gl.tensor) -> gl.tensor:
    """total + left @ right, smallest terms first, and without those that are beyond the pieces' precision."""
    for order in gl.static_range(max(len(left), len(right)) - 1, -1, -1):
        for i in gl.static_range(max(0, order + 1 - len(right)), min(order + 1, len(left))):
            total = mma_v2(left[i], right[order - i], total)
    return total


@gluon.jit
def accumulate(left: gl.tuple, right: gl.tuple, total: gl.tensor) -> gl.tensor:
    """`product` for a long sum. Tensor cores round towards zero, which would add up to too much for fp32."""
    if len(left) == 1:
        return product(left, right, total)
    else:
        return total + product(left, right, gl.zeros_like(total))
