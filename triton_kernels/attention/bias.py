"""Reading the prior, and writing its gradient.

`rows` and `columns` index queries and keys, and broadcast against each other in either order. For a
prior that is the same for every query, `rows` is None.
"""

import triton
import triton.language as tl
from triton.language.target_info import is_hip

from fastcrop.triton_kernels.attention.strided import pointers
from fastcrop.triton_kernels.common import INTERPRETED, LOG2_E


@triton.jit
def _log(x: tl.tensor) -> tl.tensor:
    if INTERPRETED:  # NumPy warns of log(0)
        return tl.where(x == 0, -float("inf"), tl.log(tl.where(x == 0, 1.0, x)))
    elif is_hip():
        return tl.log(x)
    else:  # tl.log doubles the forward loop's length; this errs by 2^-22 and keeps subnormals
        log2 = tl.inline_asm_elementwise("lg2.approx.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)
        return log2 * (1 / LOG2_E)


@triton.jit
def _locate(
    tensor: tl.tuple, head: tl.tuple, rows: tl.tensor, columns: tl.tensor, queries: tl.tensor, keys: tl.tensor
) -> tuple:
    if rows is None:
        return pointers(tensor, head, tl.zeros((), tl.int32), columns), columns < keys
    else:
        return pointers(tensor, head, rows, columns), (rows < queries) & (columns < keys)


@triton.jit
def load_log_prior(
    bias: tl.tuple,
    head: tl.tuple,
    rows: tl.tensor,
    columns: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    IS_LOG: tl.constexpr,
) -> tl.tensor:
    """What to add to the scaled products, in fp32: -inf past the last key."""
    if bias is None:
        return tl.where(columns < keys, 0.0, -float("inf"))
    else:
        addresses, inside = _locate(bias, head, rows, columns, queries, keys)
        values = tl.load(addresses, mask=inside, other=0.0).to(tl.float32)
        return tl.where(inside, values, -float("inf")) if IS_LOG else _log(values)


@triton.jit
def store_bias_gradient(
    d_bias: tl.tuple,
    bias: tl.tuple,
    head: tl.tuple,
    rows: tl.tensor,
    columns: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    d_logits: tl.tensor,
    IS_LOG: tl.constexpr,
) -> None:
    if not IS_LOG:
        addresses, inside = _locate(bias, head, rows, columns, queries, keys)
        prior = tl.load(addresses, mask=inside, other=1.0).to(tl.float32)
        d_logits /= tl.where(prior == 0, 1.0, prior)  # an excluded key's d_logits is already 0
    addresses, inside = _locate(d_bias, head, rows, columns, queries, keys)
    tl.store(addresses, d_logits, mask=inside)
