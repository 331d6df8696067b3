"""The kernels in csrc/cuda/attention.cu as a backend."""

from ctypes import c_float, c_int, c_int64, c_void_p
from typing import Any

import torch
from torch import Tensor

from fastcrop.ops import native
from fastcrop.ops.attention.bias import to_bias_gradient, to_log_prior
from fastcrop.ops.attention.dropout import Dropout

native.cuda_library()  # a missing library makes this backend fail to load

OWNED = 64  # kOwned

Problem = native.struct(
    (c_int64, "batch"),
    (c_int, "heads queries keys size v_size d_bias_by_key"),
    (c_float, "scale"),
    (native.struct((c_void_p, "seed"), (c_int, "threshold"), (c_float, "gain")), "dropout"),
    (native.Array, "q k v out d_out dq dk dv bias d_bias"),
    (c_void_p, "stats summaries"),
)


def _describe(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    dropout: Dropout | None,
    out: Tensor,
    stats: Tensor,
    is_log: bool,
    scale: float,
) -> dict[str, Any]:
    """The fields that both passes need."""
    (batch, heads, queries, size), (keys, v_size) = q.shape, v.shape[2:]
    log_prior = to_log_prior(bias, is_log, torch.float32)
    return dict(
        batch=batch,
        heads=heads,
        queries=queries,
        keys=keys,
        size=size,
        v_size=v_size,
        scale=scale,
        dropout=dropout._asdict() if dropout else None,
        q=q,
        k=k,
        v=v,
        out=out,
        bias=None if log_prior is None else log_prior.expand(batch, heads, queries, keys),
        stats=stats,
    )


def forward(*arguments: Any) -> None:
    native.call_cuda("attention_forward", Problem, **_describe(*arguments))


def backward(*arguments: Any) -> Tensor | None:
    *as_in_forward, d_out, dq, dk, dv, needs_d_bias = arguments
    q, k, _, bias, _, _, stats, is_log, _ = as_in_forward
    d_bias = stats.new_empty(*q.shape[:2], bias.shape[2], k.shape[2]) if needs_d_bias else None
    native.call_cuda(
        "attention_backward",
        Problem,
        **_describe(*as_in_forward),
        d_out=d_out,
        dq=dq,
        dk=dk,
        dv=dv,
        d_bias=d_bias,
        d_bias_by_key=needs_d_bias and bias.shape[2] == 1,
        summaries=stats.new_empty(*q.shape[:2], -(-q.shape[2] // OWNED) * OWNED, 4),
    )
    return None if d_bias is None else to_bias_gradient(d_bias.sum_to_size(bias.shape), bias, is_log)
