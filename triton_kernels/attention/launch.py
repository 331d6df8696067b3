"""The Triton backend of `fastcrop.biased_attention`: one launch forward and one backward."""

from typing import Any, Literal, NamedTuple

from torch import Size, Tensor

from fastcrop.triton_kernels.attention.arguments import Attention, Gradients
from fastcrop.triton_kernels.attention.kernels import attention_backward, attention_forward
from fastcrop.triton_kernels.attention.strided import layout
from fastcrop.triton_kernels.choice import gpu, planned, tunable
from fastcrop.triton_kernels.common import ceil_div
from fastcrop.triton_kernels.launcher import Launch

MAX_HEAD_SIZE = 256

Step = Literal["forward", "backward"]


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
# The others that `fastcrop tune` tries, for 16-bit heads up to 64.
_ALTERNATIVES = {
    "forward": [Tiling(32, 64, 2, 3), Tiling(64, 128, 4, 2), Tiling(128, 64, 8, 3)],
    "backward": [Tiling(32, 32, 2, 2), Tiling(64, 64, 4, 2), Tiling(128, 32, 8, 3)],
}


@tunable
def choose_tiling(step: Step, element_size: int, width: int) -> list[Tiling]:
    if 0 < gpu().capability < 80:
        return [_without_tensor_cores(step, element_size, width)]
    default = (_FORWARD if step == "forward" else _BACKWARD)[element_size, width]
    return [default, *(_ALTERNATIVES[step] if (element_size, width) == (2, 64) else ())]


def _without_tensor_cores(step: Step, element_size: int, width: int) -> Tiling:
    """Before sm_80 Triton multiplies in fp32 registers whatever the dtype, and cannot load ahead."""
    if step == "forward":
        return _FORWARD[4, width]._replace(warps=8, stages=1)
    crowded = element_size * width * 4 * 16 >= gpu().shared_bytes  # 16 rows each of q, k, v and d_out
    return _BACKWARD[4, width]._replace(own=8) if crowded else _BACKWARD[4, width]


class Layouts(NamedTuple):
    """Each tensor's strides, for a plan, or its `layout`, for a kernel. An absent one's is empty."""

    q: tuple[Any, ...]
    k: tuple[Any, ...]
    v: tuple[Any, ...]
    out: tuple[Any, ...]
    bias: tuple[Any, ...]
    d_out: tuple[Any, ...] = ()
    dq: tuple[Any, ...] = ()
    dk: tuple[Any, ...] = ()
    dv: tuple[Any, ...] = ()
    d_bias: tuple[Any, ...] = ()


def _layouts(q: Size, v: Size, bias: Size | None, strides: Layouts) -> Layouts:
    k, out = (*v[:3], q[3]), (*q[:3], v[3])
    d_bias = bias and (*q[:2], bias[2], v[2])
    shapes = q, k, v, out, bias, out, q, k, v, d_bias
    return Layouts._make(
        layout(shape, given, rows_are_vectors="bias" not in name) if shape and given else ()
        for name, shape, given in zip(Layouts._fields, shapes, strides, strict=True)
    )


@planned
def _plan(
    step: Step,
    q: Size,
    v: Size,
    bias: Size | None,
    element_size: int,
    is_log: bool,
    *strides: tuple[int, ...],
) -> Launch:
    (batch, heads, queries, size), (_, _, keys, v_size) = q, v
    if (widest := max(size, v_size)) > MAX_HEAD_SIZE:
        raise NotImplementedError(f"the Triton kernels take head sizes up to {MAX_HEAD_SIZE}, got {widest}")
    tiling = choose_tiling(step, element_size, max(64, 1 << (widest - 1).bit_length()))
    blocks = ceil_div(queries, tiling.own) + (ceil_div(keys, tiling.own) if step == "backward" else 0)
    return Launch(
        attention_forward if step == "forward" else attention_backward,
        (batch * heads * blocks,),
        layouts=_layouts(q, v, bias, Layouts(*strides)),
        heads=heads,
        queries=queries,
        keys=keys,
        SIZE=size,
        V_SIZE=v_size,
        IS_LOG=is_log,
        PER_QUERY=bias is not None and bias[2] > 1,
        OWN=tiling.own,
        STEP=tiling.step,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )


def _launch(step: Step, call: Attention, **gradients: Tensor | None) -> None:
    """`gradients` are in the order of `Layouts`."""
    q, k, v, bias, is_log, scale, dropout, out, stats = call
    strides = [() if t is None else t.stride() for t in (q, k, v, out, bias, *gradients.values())]
    seed, threshold, gain = dropout or (None, 0, 1.0)
    _plan(step, q.shape, v.shape, None if bias is None else bias.shape, q.element_size(), is_log, *strides)(
        q_ptr=q,
        k_ptr=k,
        v_ptr=v,
        bias_ptr=bias,
        seed_ptr=seed,
        out_ptr=out,
        stats_ptr=stats,
        scale=scale,
        threshold=threshold,
        gain=gain,
        **gradients,
    )


def forward(_: Tensor, call: Attention) -> None:
    _launch("forward", call)


def backward(q: Tensor, call: Attention, grads: Gradients) -> Tensor | None:
    d_out, dq, dk, dv, needs_d_bias = grads
    d_bias = call.stats.new_empty(*q.shape[:2], call.bias_rows, dk.shape[2]) if needs_d_bias else None
    _launch("backward", call, d_out_ptr=d_out, dq_ptr=dq, dk_ptr=dk, dv_ptr=dv, d_bias_ptr=d_bias)
    return d_bias
