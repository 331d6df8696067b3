"""Gluon helpers that both tuned families use."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.jit
def indices(ROWS: gl.constexpr, COLUMNS: gl.constexpr, LAYOUT: gl.constexpr) -> tuple:
    row = gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))
    return row[:, None], gl.arange(0, COLUMNS, gl.SliceLayout(0, LAYOUT))[None, :]


@gluon.jit
def opaque(index: gl.tensor) -> gl.tensor:
    """Hides a loop's counter from LLVM, which would keep a 64-bit counter for each address and mask."""
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [index], gl.int32, is_pure=True, pack=1)


@gluon.jit
def widen(values: gl.tensor) -> gl.tensor:
    """To fp32. This unpacks bf16 in one instruction a number, where a conversion can take two."""
    if values.dtype.is_bf16():
        UNPACK: gl.constexpr = "shl.b32 $0, $2, 16; and.b32 $1, $2, 0xffff0000;"
        return gl.inline_asm_elementwise(UNPACK, "=&r,=r,r", [values], gl.float32, True, 2)
    else:
        return values.to(gl.float32)


@gluon.jit
def narrow(values: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    """From fp32, two numbers in one instruction."""
    if DTYPE.is_bf16():
        return gl.inline_asm_elementwise(
            "cvt.rn.bf16x2.f32 $0, $2, $1;", "=r,r,r", [values], gl.bfloat16, True, 2
        )
    elif DTYPE.is_fp16():
        return gl.inline_asm_elementwise(
            "cvt.rn.f16x2.f32 $0, $2, $1;", "=r,r,r", [values], gl.float16, True, 2
        )
    else:
        return values
