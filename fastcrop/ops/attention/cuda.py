"""The kernels in csrc/cuda/attention.cu as a backend."""

from ctypes import c_float, c_int, c_int64, c_void_p
from typing import Any

from torch import Tensor

from fastcrop.ops import native
from fastcrop.ops.attention.bias import log_prior, to_bias_gradient
from fastcrop.triton_kernels.attention.arguments import Attention, Gradients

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


def _describe(call: Attention) -> dict[str, Any]:
    """The fields that both passes need."""
    (batch, heads, queries, size), (keys, v_size) = call.q.shape, call.v.shape[2:]
    bias = log_prior(call)
    return dict(
        batch=batch,
        heads=heads,
        queries=queries,
        keys=keys,
        size=size,
        v_size=v_size,
        scale=call.scale,
        dropout=call.dropout._asdict() if call.dropout else None,
        q=call.q,
        k=call.k,
        v=call.v,
        out=call.out,
        bias=None if bias is None else bias.expand(batch, heads, queries, keys),
        stats=call.stats,
    )


def forward(_: Tensor, call: Attention) -> None:
    native.call_cuda("attention_forward", Problem, **_describe(call))


def backward(q: Tensor, call: Attention, grads: Gradients) -> Tensor | None:
    (batch, heads, queries, _), empty = q.shape, call.stats.new_empty
    d_bias = empty(batch, heads, call.bias_rows, call.k.shape[2]) if grads.needs_d_bias else None
    native.call_cuda(
        "attention_backward",
        Problem,
        **_describe(call),
        d_out=grads.d_out,
        dq=grads.dq,
        dk=grads.dk,
        dv=grads.dv,
        d_bias=d_bias,
        d_bias_by_key=grads.needs_d_bias and call.bias_rows == 1,
        summaries=empty(batch, heads, -(-queries // OWNED) * OWNED, 4),
    )
    return None if d_bias is None else to_bias_gradient(d_bias, call)
