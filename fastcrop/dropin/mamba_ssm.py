"""The functions of `mamba_ssm.ops.selective_scan_interface`."""

from typing import Any

from torch import Tensor

from fastcrop.nn.mamba import mamba_inner_fn
from fastcrop.nn.tracing import traced_as
from fastcrop.ops.autocast import without_autocast
from fastcrop.ops.selective_scan import selective_scan
from fastcrop.ops.selective_scan.arguments import Scan, check
from fastcrop.reference.selective_scan import selective_scan as reference_scan

__all__ = ["mamba_inner_fn", "selective_scan_fn", "selective_scan_ref"]


@traced_as("SelectiveScanFn")
def selective_scan_fn(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    return_last_state: bool = False,
) -> Any:
    """See `fastcrop.selective_scan`. The last state has a gradient, which mamba_ssm's kernel drops."""
    return selective_scan(u, delta, A, B, C, D, z, delta_bias, delta_softplus, return_last_state)


def selective_scan_ref(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    return_last_state: bool = False,
) -> Any:
    """The same in plain PyTorch, differentiated by autograd."""
    scan = Scan(u, delta, A, B, C, D, z, delta_bias)
    check(scan)
    with without_autocast(u.device):
        y, last_state = reference_scan(*scan, delta_softplus)
    return (y.to(u.dtype), last_state) if return_last_state else y.to(u.dtype)
