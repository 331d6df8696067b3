"""The operators' floating-point operations, from their arguments' shapes.

A multiply-add is two, and a function such as exp or softplus is one. As in PyTorch's count of a matrix
product, backward is twice forward: what a backend computes again to save memory is left out.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

Shape = Sequence[int]


def _recurrence(states: int, *, skip: bool, gate: bool, bias: bool, softplus: bool) -> int:
    """For one channel and step: dt u once, then exp(dt A) h + (dt u) B and C h for each state."""
    return 1 + 7 * states + 2 * skip + 2 * gate + bias + softplus


def ss2d(x: Shape, x_proj_weight: Shape, dt_projs_weight: Shape, *_: Any, **__: Any) -> int:
    rank = dt_projs_weight[-1]
    states = (x_proj_weight[1] - rank) // 2
    projections = 2 * (rank + 2 * states) + 2 * rank
    return (
        4
        * math.prod(x)
        * (projections + _recurrence(states, skip=True, gate=False, bias=True, softplus=True))
    )


def selective_scan(
    u: Shape,
    delta: Shape,
    A: Shape,
    B: Shape,
    C: Shape,
    D: Shape | None = None,
    z: Shape | None = None,
    delta_bias: Shape | None = None,
    delta_softplus: bool = False,
    *_: Any,
    **__: Any,
) -> int:
    return math.prod(u) * _recurrence(
        A[1], skip=D is not None, gate=z is not None, bias=delta_bias is not None, softplus=delta_softplus
    )


def biased_attention(q: Shape, k: Shape, v: Shape, *_: Any, **__: Any) -> int:
    """The two matrix products, as PyTorch counts its own attention."""
    return 2 * math.prod(q[:3]) * k[2] * (q[3] + v[3])


def depthwise_conv(x: Shape, weight: Shape, *_: Any, **__: Any) -> int:
    """The products alone, as PyTorch counts its own convolutions."""
    return 2 * math.prod(x) * math.prod(weight[1:])


def _depthwise_conv_backward(x: Shape, dy: Shape, weight: Shape, *_: Any, **__: Any) -> int:
    return 2 * depthwise_conv(x, weight)


def _ss2d_backward(dy: Shape, kept: Sequence[Shape], inputs: Sequence[Shape], *_: Any, **__: Any) -> int:
    return 2 * ss2d(*inputs)


def _selective_scan_backward(
    inputs: Sequence[Any],
    dy: Shape,
    d_last: Shape | None,
    checkpoints: Shape,
    softplus: bool,
    *_: Any,
    **__: Any,
) -> int:
    u, delta, A, B, C, D, z, delta_bias = inputs
    return 2 * selective_scan(u, delta, A, B, C, D, z, delta_bias, softplus)


def _biased_attention_backward(*arguments: Any, **_: Any) -> int:
    return 2 * biased_attention(*arguments)


FORMULAS: dict[str, Callable[..., int]] = {
    "ss2d": ss2d,
    "ss2d_backward": _ss2d_backward,
    "selective_scan": selective_scan,
    "selective_scan_backward": _selective_scan_backward,
    "biased_attention": biased_attention,
    "biased_attention_backward": _biased_attention_backward,
    "depthwise_conv": depthwise_conv,
    "depthwise_conv_backward": _depthwise_conv_backward,
}


def _multiply_adds(formula: Callable[..., int], inputs: Sequence[Any], _outputs: Any) -> int:
    return formula(*(v.type().sizes() if v.isCompleteTensor() else v.toIValue() for v in inputs)) // 2


def _traced_scan(inputs: Sequence[Any], _outputs: Any) -> int:
    """Such a node lists only the tensors given: u, delta, A, B and C, then any of D, z and a bias."""
    u, _, A, _, _, *optional = (value.type().sizes() for value in inputs)
    vectors = sum(len(shape) == 1 for shape in optional)
    options = {
        "skip": vectors > 0,
        "gate": len(optional) > vectors,
        "bias": vectors > 1,
        "softplus": vectors > 1,
    }
    return math.prod(u) * _recurrence(A[1], **options) // 2


def _traced_mamba(inputs: Sequence[Any], _outputs: Any) -> int:
    """`mamba_inner_fn` takes xz, then four weights and A, with biases among them."""
    (batch, _, length), *rest = (value.type().sizes() for value in inputs)
    *weights, (dim, states) = [shape for shape in rest if len(shape) > 1][:5]
    scan = dim * _recurrence(states, skip=True, gate=True, bias=True, softplus=True)
    return batch * length * (2 * sum(map(math.prod, weights)) + scan) // 2


# For `FlopCountAnalysis.set_op_handle`. fvcore counts a multiply-add as one. In a trace, the drop-ins
# and patched layers appear as the originals' autograd functions: see `fastcrop.nn.tracing`.
FVCORE_HANDLES: dict[str, Callable[..., int]] = {
    **{f"fastcrop::{name}": partial(_multiply_adds, formula) for name, formula in FORMULAS.items()},
    **{
        f"prim::PythonOp.SelectiveScan{end}": _traced_scan
        for end in ("", "Fn", "Cuda", "Core", "Oflex", "Mamba")
    },
    "prim::PythonOp.MambaInnerFn": _traced_mamba,
}
