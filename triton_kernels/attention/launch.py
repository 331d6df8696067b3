"""The Triton backend of `fastcrop.biased_attention`: one launch forward and one backward."""

from typing import Any, Literal, NamedTuple

from torch import Tensor

from fastcrop.triton_kernels.attention.kernels import attention_backward, attention_forward
from fastcrop.triton_kernels.attention.strided import strided
from fastcrop.triton_kernels.common import ceil_div

MAX_HEAD_SIZE = 256


class Tiling(NamedTuple):
    own: int
    step: int
    warps: int
    stages: int


# By (bytes an element, largest head size), and never by length, which must not compile again.
# Chosen from the compiler's register and instruction counts for sm_90, not from timings.
_FORWARD = {
    (2, 64): Tiling(64, 64, 4, 3),
    (2, 128): Tiling(64, 32, 4, 2),
    (2, 256): Tiling(32, 32, 4, 2),
    (4, 64): Tiling(64, 32, 4, 2),
    (4, 128): Tiling(32, 32, 8, 1),
    (4, 256): Tiling(16, 16, 8, 1),
}
_BACKWARD = {
    (2, 64): Tiling(64, 32, 4, 2),
    (2, 128): Tiling(32, 16, 4, 2),
    (2, 256): Tiling(16, 16, 8, 2),
    (4, 64): Tiling(32, 32, 8, 1),
    (4, 128): Tiling(16, 16, 8, 1),
    (4, 256): Tiling(16, 16, 8, 1),
}


def choose_config(step: Literal["forward", "backward"], q: Tensor, v: Tensor) -> Tiling:
    size = max(q.shape[3], v.shape[3])
    if size > MAX_HEAD_SIZE:
        raise NotImplementedError(f"the Triton kernels take head sizes up to {MAX_HEAD_SIZE}, got {size}")
    table = _FORWARD if step == "forward" else _BACKWARD
    return table[q.element_size(), max(64, 1 << (size - 1).bit_length())]


def _is_per_query(bias: Tensor | None) -> bool:
    return bias is not None and bias.shape[2] > 1


def _shared_arguments(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    dropout: tuple[Tensor, int, float] | None,
    out: Tensor,
    stats: Tensor,
    is_log: bool,
    scale: float,
    tiling: Tiling,
) -> dict[str, Any]:
    seed, threshold, gain = dropout or (None, 0, 1.0)
    _, heads, queries, size = q.shape
    _, _, keys, v_size = v.shape
    return dict(
        Q=strided(q),
        K=strided(k),
        V=strided(v),
        Bias=strided(bias, rows_are_vectors=False),
        seed_ptr=seed,
        Out=strided(out),
        stats_ptr=stats,
        heads=heads,
        queries=queries,
        keys=keys,
        scale=scale,
        threshold=threshold,
        gain=gain,
        SIZE=size,
        V_SIZE=v_size,
        IS_LOG=is_log,
        PER_QUERY=_is_per_query(bias),
        OWN=tiling.own,
        STEP=tiling.step,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )


def _grid(q: Tensor, tiling: Tiling, *lengths: int) -> tuple[int]:
    return (q.shape[0] * q.shape[1] * sum(ceil_div(length, tiling.own) for length in lengths),)


def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    dropout: tuple[Tensor, int, float] | None,
    out: Tensor,
    stats: Tensor,
    is_log: bool,
    scale: float,
) -> None:
    tiling = choose_config("forward", q, v)
    arguments = _shared_arguments(q, k, v, bias, dropout, out, stats, is_log, scale, tiling)
    attention_forward[_grid(q, tiling, q.shape[2])](**arguments)


def backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    dropout: tuple[Tensor, int, float] | None,
    out: Tensor,
    stats: Tensor,
    is_log: bool,
    scale: float,
    d_out: Tensor,
    dq: Tensor,
    dk: Tensor,
    dv: Tensor,
    needs_d_bias: bool,
) -> Tensor | None:
    tiling = choose_config("backward", q, v)
    (batch, heads, queries, _), keys = q.shape, k.shape[2]
    d_bias = (
        stats.new_empty(batch, heads, queries if _is_per_query(bias) else 1, keys) if needs_d_bias else None
    )
    attention_backward[_grid(q, tiling, queries, keys)](
        **_shared_arguments(q, k, v, bias, dropout, out, stats, is_log, scale, tiling),
        DOut=strided(d_out),
        DQ=strided(dq),
        DK=strided(dk),
        DV=strided(dv),
        DBias=strided(d_bias, rows_are_vectors=False),
    )
    return d_bias
