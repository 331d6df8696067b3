"""The operators in standard ONNX, with the recurrence as one Scan, so that no size is fixed in the graph.

A translation takes its registered operator's arguments. It leaves out the last output, which only
backward reads.
"""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch
from onnxscript import ir
from onnxscript import opset18 as op

Value = Any  # a tensor in the graph under construction


def _ss2d(
    x: Value,
    x_proj_weight: Value,
    dt_weight: Value,
    dt_bias: Value,
    A_logs: Value,
    Ds: Value,
    backend: str | None,
    keep: str = "none",
    merge: bool = True,
) -> tuple[Value]:
    dtype, rank, states = x.dtype, dt_weight.shape[2], A_logs.shape[1]
    x, x_proj_weight, dt_weight, dt_bias, A_logs, Ds = _widened(
        x, x_proj_weight, dt_weight, dt_bias, A_logs, Ds
    )
    maps = op.Transpose(x, perm=[1, 2, 0, 3]), op.Transpose(x, perm=[2, 1, 0, 3])  # by row, and by column
    pixels = op.ReduceProd(op.Shape(x, start=1, end=3))
    sequence = [1], pixels, op.Shape(maps[0], start=2)
    forwards = op.Concat(*(_reshape(m, *sequence) for m in maps), axis=0)
    u = op.Concat(forwards, _reversed_steps(forwards), axis=0)  # (4, L, batch, D)

    projection, bounds = _linear(u, x_proj_weight), (0, rank, rank + states, rank + 2 * states)
    low_rank, B, C = (op.Slice(projection, [start], [end], [3]) for start, end in pairwise(bounds))
    dt = op.Softplus(op.Add(_linear(low_rank, dt_weight), op.Unsqueeze(dt_bias, [1, 2])))
    A = op.Reshape(op.Neg(op.Exp(A_logs)), [4, -1, states])
    y, _ = _recurrence(A, *(op.Transpose(t, perm=[1, 2, 0, 3]) for t in (u, dt, B, C)))
    y = op.Add(op.Transpose(y, perm=[2, 0, 1, 3]), op.Mul(u, op.Reshape(Ds, [4, 1, 1, -1])))

    y = op.Add(op.Slice(y, [0], [2], [0]), _reversed_steps(op.Slice(y, [2], [4], [0])))
    rows, columns = (_reshape(op.Gather(y, k), op.Shape(m)) for k, m in enumerate(maps))
    y = op.Add(op.Transpose(rows, perm=[2, 0, 1, 3]), op.Transpose(columns, perm=[2, 1, 0, 3]))
    return (y if dtype == ir.DataType.FLOAT16 else op.Cast(y, to=dtype),)


def _reversed_steps(sequences: Value) -> Value:
    return op.Slice(sequences, [-1], [-(2**63)], [1], [-1])


def _linear(sequences: Value, weight: Value) -> Value:
    """Each direction's own weight, (4, outputs, inputs), as one product over all steps and images."""
    shape = op.Shape(sequences, end=3)
    rows = _reshape(sequences, [4], op.ReduceProd(op.Slice(shape, [1], [3])), op.Shape(sequences, start=3))
    product = op.MatMul(rows, op.Transpose(weight, perm=[0, 2, 1]))
    return _reshape(product, shape, op.Shape(product, start=2))


def _selective_scan(
    u: Value,
    delta: Value,
    A: Value,
    B: Value,
    C: Value,
    D: Value | None,
    z: Value | None,
    delta_bias: Value | None,
    softplus: bool,
    fp32_output: bool,
    backend: str | None,
    keep_states: bool = False,
) -> tuple[Value, Value]:
    dtype = u.dtype
    u, dt, A, B, C, D, z, delta_bias = _widened(u, delta, A, B, C, D, z, delta_bias)
    if delta_bias is not None:
        dt = op.Add(dt, op.Unsqueeze(delta_bias, [1]))
    if softplus:
        dt = op.Softplus(dt)

    groups = op.Shape(B, start=1, end=2)
    channels = groups, op.Div(op.Shape(A, end=1), groups)
    grouped = op.Shape(u, end=1), *channels, op.Shape(u, start=2)
    sequences = *(_reshape(t, *grouped) for t in (u, dt)), B, C
    y, last_state = _recurrence(
        _reshape(A, *channels, op.Shape(A, start=1)), *(op.Transpose(t, perm=[3, 0, 1, 2]) for t in sequences)
    )
    y = _reshape(op.Transpose(y, perm=[1, 2, 3, 0]), op.Shape(u))
    last_state = _reshape(last_state, op.Shape(u, end=1), op.Shape(A))

    if D is not None:
        y = op.Add(y, op.Mul(u, op.Unsqueeze(D, [1])))
    if z is not None:
        y = op.Mul(y, op.Mul(z, op.Sigmoid(z)))
    return y if fp32_output else op.Cast(y, to=dtype), last_state


def _recurrence(A: Value, u: Value, dt: Value, B: Value, C: Value) -> tuple[Value, Value]:
    """C h at each step, shaped like u, and the last h.

    A is (groups, channels, N); u and dt are (L, batch, groups, channels); B and C (L, batch, groups, N).
    """
    shape = op.Concat(op.Shape(u, start=1, end=2), op.Shape(A), axis=0)
    h = op.Expand(op.CastLike(0.0, A), shape)
    sequences = (
        op.Unsqueeze(dt, [4]),
        op.Unsqueeze(op.Mul(dt, u), [4]),
        op.Unsqueeze(B, [3]),
        op.Unsqueeze(C, [3]),
    )
    scan = op.Scan(h, *sequences, body=_step(A), num_scan_inputs=len(sequences)).producer()
    scan.resize_outputs(2)  # the exporter does not read their number from the body
    h, y = scan.outputs
    return y, h


def _step(A: Value) -> ir.Graph:
    """The Scan's body, which reads A from the graph around it."""
    tape = ir.tape.Tape()
    h, dt, dt_u, B, C = inputs = [ir.Value(name=f"scan_{name}") for name in ("h", "dt", "dt_u", "B", "C")]
    decay = tape.op("Exp", [tape.op("Mul", [dt, A])])
    h = tape.op("Add", [tape.op("Mul", [decay, h]), tape.op("Mul", [dt_u, B])])
    states_axis = tape.op("Constant", [], {"value_ints": [3]})
    y = tape.op("ReduceSum", [tape.op("Mul", [h, C]), states_axis], {"keepdims": 0})
    for index, node in enumerate(tape.nodes):
        node.outputs[0].name = f"scan_step_{index}"
    return ir.Graph(inputs, [h, y], nodes=tape.nodes, name="step")


def _biased_attention(
    q: Value,
    k: Value,
    v: Value,
    bias: Value | None,
    seed: Value | None,
    is_log: bool,
    scale: float | None,
    dropout_p: float,
    backend: str | None,
) -> tuple[Value]:
    if seed is not None:
        raise ValueError("fastcrop.biased_attention's dropout has no ONNX form; call model.eval() first")
    dtype, scale = q.dtype, q.shape[3] ** -0.5 if scale is None else scale
    bias_is_2d = bias is not None and len(bias.shape) == 2
    q, k, v, bias = _widened(q, k, v, bias)
    logits = op.Mul(op.MatMul(q, op.Transpose(k, perm=[0, 1, 3, 2])), op.CastLike(scale, q))
    if bias is not None:
        bias = op.Unsqueeze(bias, [1, 2]) if bias_is_2d else bias
        logits = op.Add(logits, bias if is_log else op.Log(bias))
    excluded = op.Equal(logits, op.CastLike(-math.inf, q))
    weights = op.Where(excluded, op.CastLike(0.0, q), op.Softmax(logits, axis=3))  # a row may have no key
    return (op.Cast(op.MatMul(weights, v), to=dtype),)


def _reshape(value: Value, *sizes: Value | list[int]) -> Value:
    """To the concatenation of `sizes`, in which 0 means 0."""
    parts = (op.Constant(value_ints=part) if isinstance(part, list) else part for part in sizes)
    return op.Reshape(value, op.Concat(*parts, axis=0), allowzero=True)


def _widened(*values: Value | None) -> Sequence[Value]:
    """In the first one's dtype, but at least fp32."""
    lead: Value = values[0]
    dtype = lead.dtype if lead.dtype == ir.DataType.DOUBLE else ir.DataType.FLOAT
    return [None if value is None else op.Cast(value, to=dtype) for value in values]


TRANSLATIONS: dict[Any, Callable[..., Any]] = {
    torch.ops.fastcrop.ss2d.default: _ss2d,
    torch.ops.fastcrop.selective_scan.default: _selective_scan,
    torch.ops.fastcrop.biased_attention.default: _biased_attention,
}
