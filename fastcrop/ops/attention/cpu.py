"""The C++ attention in csrc/cpu/attention.cpp as a backend. It computes in fp32 whatever the dtype."""

from ctypes import c_double, c_int64, c_void_p
from typing import Any

from torch import Tensor

from fastcrop.ops.attention.bias import log_prior, to_bias_gradient
from fastcrop.ops.cpu_threads import share_out
from fastcrop.ops.native import Array, call_cpu, cpu_library, readable, struct, writable
from fastcrop.triton_kernels.attention.arguments import Attention, Gradients

cpu_library()  # a missing library makes this backend fail to load

Problem = struct(
    (c_int64, "batch heads queries keys size v_size parts workers seed threshold d_bias_by_query"),
    (c_double, "scale gain"),
    (Array, "q k v out bias d_out dq dk dv d_bias"),
    (c_void_p, "stats"),
)


def _describe(call: Attention) -> dict[str, Any]:
    """The fields that both passes need."""
    (batch, heads, queries, size), (_, _, keys, v_size) = call.q.shape, call.v.shape
    parts, workers = share_out(batch * heads, queries)
    bias = log_prior(call)
    seed, threshold, gain = call.dropout or (0, -(2**15), 1.0)
    return dict(
        batch=batch,
        heads=heads,
        queries=queries,
        keys=keys,
        size=size,
        v_size=v_size,
        parts=parts,
        workers=workers,
        seed=int(seed),
        threshold=threshold,
        scale=call.scale,
        gain=gain,
        q=readable(call.q),
        k=readable(call.k),
        v=readable(call.v),
        bias=None if bias is None else bias.expand(batch, heads, queries, keys),
        stats=call.stats,
    )


def forward(_: Tensor, call: Attention) -> None:
    out = writable(call.out)
    call_cpu("attention_forward", Problem, **_describe(call), out=out)
    if out is not call.out:
        call.out.copy_(out)


def backward(q: Tensor, call: Attention, grads: Gradients) -> Tensor | None:
    problem, empty = _describe(call), call.stats.new_empty
    (batch, heads, queries, _), keys, parts = q.shape, problem["keys"], problem["parts"]
    dq = writable(grads.dq)
    # Each part of a head's queries adds its own share to whatever belongs to a key.
    dk, dv = (
        writable(grad) if parts == 1 else empty(batch, heads * parts, keys, grad.shape[3])
        for grad in (grads.dk, grads.dv)
    )
    by_query = call.bias_rows > 1
    d_bias = empty(batch, heads, queries if by_query else parts, keys) if grads.needs_d_bias else None
    call_cpu(
        "attention_backward",
        Problem,
        **problem,
        out=readable(call.out),
        d_out=readable(grads.d_out),
        dq=dq,
        dk=dk,
        dv=dv,
        d_bias=d_bias,
        d_bias_by_query=by_query,
    )
    if parts > 1:
        dk, dv = (shares.unflatten(1, (heads, parts)).sum(2) for shares in (dk, dv))
    for grad, result in (grads.dq, dq), (grads.dk, dk), (grads.dv, dv):
        if result is not grad:
            grad.copy_(result)
    return None if d_bias is None else to_bias_gradient(d_bias, call)
