"""The functions of VMamba's `csms6s` and `csm_triton`."""

from functools import reduce

import torch
from einops import rearrange
from torch import Tensor

from fastcrop.nn.tracing import traced_as
from fastcrop.ops.selective_scan import selective_scan

__all__ = ["cross_merge_fn", "cross_scan_fn", "selective_scan_fn"]

_ROWS, _COLUMNS = "(h w)", "(w h)"
# For each value of `scans`, the four directions: their order, and whether it is reversed.
_DIRECTIONS = {
    0: ((_ROWS, False), (_COLUMNS, False), (_ROWS, True), (_COLUMNS, True)),
    1: ((_ROWS, False),) * 4,
    2: ((_ROWS, False), (_ROWS, False), (_ROWS, True), (_ROWS, True)),
}


@traced_as("SelectiveScanCuda")
def selective_scan_fn(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = True,
    oflex: bool = True,
    backend: str | None = None,
) -> Tensor:
    """See `fastcrop.selective_scan`. `delta` and its bias may have fewer channels than `u`.

    `backend` takes VMamba's names. "torch" is our reference. The others all follow the tensor, and
    differ as in VMamba: "core" and "mamba" ignore `oflex`, which asks for an fp32 result.
    """
    if backend not in (None, "oflex", "core", "mamba", "torch"):
        raise ValueError(f"backend must be None, 'oflex', 'core', 'mamba' or 'torch', got {backend!r}")
    delta, delta_bias = delta_for_each_channel(u, delta, delta_bias)
    return selective_scan(
        *(u, delta, A, B, C, D, None, delta_bias, delta_softplus),
        fp32_output=oflex and backend not in ("core", "mamba"),
        backend="reference" if backend == "torch" else None,
    )


def delta_for_each_channel(
    u: Tensor, delta: Tensor, delta_bias: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """oflex lets one channel of delta, and of its bias, serve a run of u's channels."""
    if not all(isinstance(t, Tensor) and t.dim() == 3 for t in (u, delta)) or delta.shape[1] == u.shape[1]:
        return delta, delta_bias  # the operator refuses what is malformed
    dim, given = u.shape[1], delta.shape[1]
    if given == 0 or dim % given:
        raise ValueError(f"delta must have a number of channels that divides {dim}, got {given}")
    if delta_bias is not None:
        if delta_bias.shape != (given,):
            raise ValueError(f"delta_bias must have shape ({given}), got {tuple(delta_bias.shape)}")
        delta_bias = delta_bias.repeat_interleave(dim // given)
    return delta.repeat_interleave(dim // given, dim=1), delta_bias


def cross_scan_fn(
    x: Tensor,
    in_channel_first: bool = True,
    out_channel_first: bool = True,
    one_by_one: bool = False,
    scans: int = 0,
    force_torch: bool = False,
) -> Tensor:
    """Read a map in four directions.

    Args:
        x: (batch, C, H, W), or (batch, H, W, C) without `in_channel_first`. With `one_by_one` there
            is a map for each direction: (batch, 4, C, H, W) or (batch, H, W, 4, C).
        scans: 0 for rows, columns and their reverses; 1 for rows; 2 for rows and their reverse.
        force_torch: ignored, since this is always PyTorch.

    Returns:
        (batch, 4, C, H W), or (batch, H W, 4, C) without `out_channel_first`.
    """
    maps = _four("x", x, in_channel_first) if one_by_one else (x,) * 4
    if maps[0].dim() != 4:
        raise ValueError(f"x must have 4 dimensions, got shape {tuple(x.shape)}")
    sequences = []
    for one, (order, reverse) in zip(maps, _directions(scans), strict=True):
        line = rearrange(one, f"{_axes('h w', in_channel_first)} -> {_axes(order, out_channel_first)}")
        sequences.append(line.flip(2 if out_channel_first else 1) if reverse else line)
    return torch.stack(sequences, dim=1 if out_channel_first else 2).contiguous()


def cross_merge_fn(
    y: Tensor,
    in_channel_first: bool = True,
    out_channel_first: bool = True,
    one_by_one: bool = False,
    scans: int = 0,
    force_torch: bool = False,
) -> Tensor:
    """Put four sequences back at their pixels. "In" and "out" are those of `cross_scan_fn`.

    Args:
        y: the sequences, viewed as (batch, 4, C, H, W), or (batch, H, W, 4, C) without
            `out_channel_first`.

    Returns:
        Their sum, (batch, C, H W), or (batch, H W, C) without `in_channel_first`. With `one_by_one`
        they stay apart: (batch, 4, C, H W) or (batch, H W, 4, C).
    """
    axis, maps = 2 if out_channel_first else 1, []
    for one, (order, reverse) in zip(_four("y", y, out_channel_first), _directions(scans), strict=True):
        line = one.flatten(axis, axis + 1)
        pattern = f"{_axes(order, out_channel_first)} -> {_axes(_ROWS, in_channel_first)}"
        height, width = one.shape[axis : axis + 2]
        maps.append(rearrange(line.flip(axis) if reverse else line, pattern, h=height, w=width))
    merged = torch.stack(maps, dim=1 if in_channel_first else 2) if one_by_one else reduce(torch.add, maps)
    return merged.contiguous()


def _axes(pixels: str, channel_first: bool) -> str:
    return f"b c {pixels}" if channel_first else f"b {pixels} c"


def _directions(scans: int) -> tuple[tuple[str, bool], ...]:
    if scans not in _DIRECTIONS:
        raise ValueError(f"scans must be 0 (cross), 1 (one way) or 2 (both ways), got {scans!r}")
    return _DIRECTIONS[scans]


def _four(name: str, maps: Tensor, channel_first: bool) -> tuple[Tensor, ...]:
    axis, expected = (1, "batch, 4, C, H, W") if channel_first else (3, "batch, H, W, 4, C")
    if maps.dim() != 5 or maps.shape[axis] != 4:
        raise ValueError(f"{name} must have shape ({expected}), got {tuple(maps.shape)}")
    return maps.unbind(axis)
