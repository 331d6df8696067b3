"""The step size, from a pixel's low-rank projection."""

import triton
import triton.language as tl

from fastcrop.triton_kernels.common import LOG2_E, dot


@triton.jit
def step_size(low_rank: tl.tensor, dt_weight: tl.tensor, dt_bias: tl.tensor) -> tuple:
    """dt = softplus(low_rank @ dt_weight + dt_bias), and its slope, both (1, lines, channels).

    Softplus is max(z, 0) + log1p(exp(-|z|)). A polynomial log1p keeps the tiny steps that log(1 + e)
    rounds away, and spares the special-function unit. Its relative error is 2e-7 for fp32, and 6e-5
    for 16-bit inputs, whose own rounding is at least 5e-4.
    """
    z = dot(low_rank, dt_weight)[None] + dt_bias
    e = tl.exp2(tl.abs(z) * -LOG2_E)
    if low_rank.dtype == tl.float32:
        high = ((-0.00853918483 * e + 0.0440895475) * e - 0.107681594) * e + 0.177452329
        log1p_over_e = (((high * e - 0.244954596) * e + 0.332754791) * e - 0.499974053) * e + 0.999999806
    else:
        high = (0.041347195 * e - 0.157426987) * e + 0.306300781
        log1p_over_e = (high * e - 0.496977769) * e + 0.999943276
    root = tl.rsqrt(1 + e)  # one instruction, where a division is several
    return tl.maximum(z, 0) + e * log1p_over_e, tl.where(z > 0, root, e * root) * root
