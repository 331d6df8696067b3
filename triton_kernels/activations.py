"""Activations that the fused layers' kernels share."""

import triton
import triton.language as tl

from fastcrop.triton_kernels.common import LOG2_E


@triton.jit
def silu(z: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Its value and its slope."""
    sigmoid = 1.0 / (1.0 + tl.exp2(z * -LOG2_E))
    value = z * sigmoid
    return value, sigmoid + value * (1.0 - sigmoid)
