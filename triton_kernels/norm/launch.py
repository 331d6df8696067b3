"""Tiles and grids for the norm's kernels."""

import math
from typing import NamedTuple

from fastcrop.triton_kernels.choice import gpu, planned, tunable
from fastcrop.triton_kernels.common import ceil_div
from fastcrop.triton_kernels.launcher import Launch
from fastcrop.triton_kernels.norm.kernels import norm_backward, norm_forward

_RESIDENT_WARPS = 16  # what a multiprocessor holds at up to 128 registers a thread


class Config(NamedTuple):
    rows: int  # in a tile
    warps: int


@tunable
def choose_config(columns: int, backward: bool) -> list[Config]:
    """Each candidate is a tile's numbers and a thread's. Backward holds twice as much for each number."""
    tiles = [(1024, 8), (2048, 8), (512, 4) if backward else (2048, 16)]
    return [
        Config(max(1, tile // columns), min(16, max(tile, columns) // (32 * each))) for tile, each in tiles
    ]


@planned
def plan(shape: tuple[int, ...], planes: int | None, pitch: int, eps: float, rms: bool, silu: bool) -> Launch:
    """For forward, or without `planes` for backward."""
    rows, width = math.prod(shape[:-1]), shape[-1]
    if rows >= 2**30:
        raise NotImplementedError(f"x must have fewer than 2^30 rows, got {rows}")
    columns = 1 << (width - 1).bit_length()
    config = choose_config(columns, planes is None)
    tiles = ceil_div(rows, config.rows)
    fixed = dict(
        rows=rows,
        rows_per_sample=math.prod(shape[1:-1]),
        eps=eps,
        width=width,
        gate_pitch=pitch,
        RMS=rms,
        SILU=silu,
        ROWS=config.rows,
        COLUMNS=columns,
        num_warps=config.warps,
    )
    if planes is not None:
        return Launch(norm_forward, (tiles,), PLANES=planes, **fixed)
    resident = gpu().multiprocessors * max(1, _RESIDENT_WARPS // config.warps)
    return Launch(norm_backward, (min(tiles, resident),), **fixed)
