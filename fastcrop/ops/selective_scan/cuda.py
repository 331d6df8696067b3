"""The kernels in csrc/cuda/selective_scan.cu as a backend."""

from ctypes import c_int, c_int64, c_void_p
from typing import Any

from torch import Tensor

from fastcrop.ops import native
from fastcrop.ops.segments import Segments, cut, parameter_gradients
from fastcrop.ops.selective_scan.arguments import CHUNK, Scan

native.cuda_library()  # a missing library makes this backend fail to load

_MOST_ROWS, _ROWS_IN_A_WARP = 32, 4
_ROWS_WANTED = 128  # for each multiprocessor. With that many channels, each is walked only once.


Problem = native.struct(
    (Segments, "segments"),
    (c_int64, "length"),
    (c_int, "groups rows blocks softplus"),
    (native.Array, "u delta z y dy du d_delta dz B C dBC"),
    (c_void_p, "D delta_bias last_state checkpoints"),
)


def _describe(scan: Scan, softplus: bool, tables: str) -> dict[str, Any]:
    """The fields that both passes need."""
    fields = scan._asdict()
    A, (batch, groups, _, length) = fields.pop("A"), scan.B.shape
    members = len(A) // groups
    blocks = -(-members // _MOST_ROWS)
    rows = _ROWS_IN_A_WARP * -(-members // (_ROWS_IN_A_WARP * blocks))
    wanted = native.multiprocessors(A.device) * _ROWS_WANTED // (batch * groups * blocks * rows)
    segments = cut(batch, length, CHUNK, wanted, A[None], tables)
    return dict(
        fields, segments=segments, length=length, groups=groups, rows=rows, blocks=blocks, softplus=softplus
    )


def forward(
    _: Tensor, scan: Scan, softplus: bool, y: Tensor, last_state: Tensor, checkpoints: Tensor
) -> None:
    problem = _describe(scan, softplus, "h")
    native.call_cuda(
        "selective_scan_forward", Problem, **problem, y=y, last_state=last_state, checkpoints=checkpoints
    )


def backward(
    u: Tensor, scan: Scan, softplus: bool, dy: Tensor, d_last_state: Tensor | None, checkpoints: Tensor
) -> Scan:
    problem = _describe(scan, softplus, "m d_parameters")
    problem["segments"]["last_m"] = d_last_state
    du, d_delta, dz = (
        u.new_empty(u.shape),
        u.new_empty(u.shape),
        None if scan.z is None else u.new_empty(u.shape),
    )
    batch, groups, states, length = scan.B.shape
    dBC = scan.A.new_empty(2, batch, groups, problem["blocks"], states, length)
    native.call_cuda(
        "selective_scan_backward",
        Problem,
        **problem,
        dy=dy,
        checkpoints=checkpoints,
        du=du,
        d_delta=d_delta,
        dz=dz,
        dBC=dBC.flatten(1, 3),
    )
    dB, dC = (shares.sum(2) for shares in dBC)
    # Copies, because an operator's outputs may not share memory.
    dA, dD, d_bias = (grad[0].clone() for grad in parameter_gradients(problem["segments"]))
    return Scan(du, d_delta, dA, dB, dC, dD, dz, d_bias)
