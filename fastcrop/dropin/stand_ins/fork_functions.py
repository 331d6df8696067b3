"""Functions that forks of mamba_ssm added, and that other projects import without carrying those forks."""

from torch import Tensor

from fastcrop.dropin.mamba_ssm import selective_scan_fn, selective_scan_ref
from fastcrop.nn.mamba.inner import project_out, scan_inputs
from fastcrop.nn.tracing import traced_as
from fastcrop.ops.selective_scan import selective_scan


@traced_as("MambaInnerFnNoOutProj")
def mamba_inner_fn_no_out_proj(
    xz: Tensor,
    conv1d_weight: Tensor,
    conv1d_bias: Tensor | None,
    x_proj_weight: Tensor,
    delta_proj_weight: Tensor,
    A: Tensor,
    B: Tensor | None = None,
    C: Tensor | None = None,
    D: Tensor | None = None,
    delta_bias: Tensor | None = None,
    B_proj_bias: Tensor | None = None,
    C_proj_bias: Tensor | None = None,
    delta_softplus: bool = True,
) -> Tensor:
    """Vim's `mamba_inner_fn` that stops after the gated scan, at (batch, dim, L)."""
    u, delta, B, C, z = scan_inputs(
        xz, conv1d_weight, conv1d_bias, x_proj_weight, delta_proj_weight, A, B, C, B_proj_bias, C_proj_bias
    )
    return selective_scan(u, delta, A, B, C, D, z, delta_bias, delta_softplus)


@traced_as("BiMambaInnerFn")
def bimamba_inner_fn(
    xz: Tensor,
    conv1d_weight: Tensor,
    conv1d_bias: Tensor | None,
    x_proj_weight: Tensor,
    delta_proj_weight: Tensor,
    out_proj_weight: Tensor,
    out_proj_bias: Tensor | None,
    A: Tensor,
    A_b: Tensor,
    B: Tensor | None = None,
    C: Tensor | None = None,
    D: Tensor | None = None,
    delta_bias: Tensor | None = None,
    B_proj_bias: Tensor | None = None,
    C_proj_bias: Tensor | None = None,
    delta_softplus: bool = True,
) -> Tensor:
    """Vim's `mamba_inner_fn` that adds a backward scan of the same inputs, decaying by `A_b`."""

    def scan(rates: Tensor, u: Tensor, delta: Tensor, B: Tensor, C: Tensor, z: Tensor) -> Tensor:
        return selective_scan(u, delta, rates, B, C, D, z, delta_bias, delta_softplus)

    inputs = scan_inputs(
        xz, conv1d_weight, conv1d_bias, x_proj_weight, delta_proj_weight, A, B, C, B_proj_bias, C_proj_bias
    )
    y = scan(A, *inputs) + scan(A_b, *(tensor.flip(-1) for tensor in inputs)).flip(-1)
    return project_out(y, out_proj_weight, out_proj_bias)


def ungated_scan_fn(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    nrows: int = 1,
) -> Tensor:
    """The scan of early VMamba's `selective_scan` package. `nrows` only tuned its launch."""
    return selective_scan_fn(u, delta, A, B, C, D, None, delta_bias, delta_softplus)


def ungated_scan_ref(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
) -> Tensor:
    return selective_scan_ref(u, delta, A, B, C, D, None, delta_bias, delta_softplus)
