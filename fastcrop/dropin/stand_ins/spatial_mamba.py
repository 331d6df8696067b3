"""Spatial-Mamba's two extensions: a scan that returns its states, and a convolution for evaluation."""

from functools import reduce

import torch
import torch.nn.functional as F
from torch import Tensor

from fastcrop.dropin.stand_ins.scan_extensions import oflex_bwd, oflex_fwd
from fastcrop.nn.tracing import traced_as
from fastcrop.ops.autocast import without_autocast


@torch.no_grad()
def states_fwd(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    D: Tensor | None,
    delta_bias: Tensor | None,
    delta_softplus: bool,
    nrows: int = 1,
    out_float: bool = False,
) -> list[Tensor]:
    """[every step's states as (batch, dim, N, L), x]. As in the original, D has no effect."""
    scans = [
        oflex_fwd(u, delta, *one, None, delta_bias, delta_softplus, nrows, out_float)
        for one in _each_state(A, B)
    ]
    states, x = zip(*scans, strict=True)
    return [_joined([state[:, :, None] for state in states], 2), _joined(list(x), 3)]


@torch.no_grad()
def states_bwd(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    D: Tensor | None,
    delta_bias: Tensor | None,
    dout: Tensor,
    x: Tensor,
    delta_softplus: bool,
    nrows: int = 1,
) -> list[Tensor | None]:
    """The gradients of the first six arguments."""
    scans = [
        oflex_bwd(u, delta, *one, None, delta_bias, d_state, saved, delta_softplus)
        for one, d_state, saved in zip(_each_state(A, B), dout.unbind(2), x.split(2, dim=3), strict=True)
    ]
    du, d_delta, dA, dB, _, _, d_bias = (list(grads) for grads in zip(*scans, strict=True))
    return [
        reduce(torch.add, du),
        reduce(torch.add, d_delta),
        _joined(dA, 1),
        _joined(dB, 2),
        None if D is None else torch.zeros_like(D),
        None if delta_bias is None else reduce(torch.add, d_bias),
    ]


def _each_state(A: Tensor, B: Tensor) -> list[tuple[Tensor, Tensor, Tensor]]:
    """A, B and C of scans with one state each. A C of one makes that state the output."""
    return [(a, b, torch.ones_like(b)) for a, b in zip(A.split(1, dim=1), B.split(1, dim=2), strict=True)]


def _joined(parts: list[Tensor], dim: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)


class DepthwiseFunction:
    """A depthwise convolution that pads by repeating the map's edge."""

    @staticmethod
    @traced_as("DepthwiseFunction")
    def apply(
        x: Tensor, weight: Tensor, bias: Tensor | None, rows: int, columns: int, has_bias: bool
    ) -> Tensor:
        padded = F.pad(x, (columns, columns, rows, rows), mode="replicate")
        with without_autocast(x.device):
            return F.conv2d(padded, weight, bias if has_bias else None, groups=len(weight))
