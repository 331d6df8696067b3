"""The last launch of a backward pass, which adds partial sums in a fixed order."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastcrop.triton_kernels.common import ceil_div, steps
from fastcrop.triton_kernels.launcher import Launch
from fastcrop.triton_kernels.selective_scan.arguments import Scan
from fastcrop.triton_kernels.selective_scan.shape import Shape

_BLOCK = tl.constexpr(512)  # of B's gradient and of C's, in a program


class Partials(NamedTuple):
    """What a backward kernel writes. All are contiguous, and the last two flat and fp32."""

    u: Tensor
    delta: Tensor
    z: Tensor | None
    coefficients: Tensor  # (batch, groups, coefficient_parts, 2 N, L), for B and then C
    parameters: Tensor  # (parameter_parts, N + 2, dim), for A, D and the bias


class Gradients:
    """Allocates `Partials`, and turns them into a `Scan` of gradients.

    `rows` of the parameters' parts are added side by side, which pays when there are thousands.
    """

    def __init__(self, shape: Shape, coefficient_parts: int, parameter_parts: int, rows: int = 1) -> None:
        batch, dim, groups, N, L = shape[:5]
        self._sequences, self._coefficients = (batch, dim, L), (batch, groups, N, L)
        self._partials = batch * groups * coefficient_parts * 2 * N * L, parameter_parts * (N + 2) * dim
        align, columns = 4 if L % 4 == 0 and N % 4 else 1, 128 if rows == 1 else 32
        self._sum = Launch(
            scan_sum,
            (ceil_div((N + 2) * dim, columns) + batch * groups * ceil_div(N * L, _BLOCK.value),),
            coefficient_parts=coefficient_parts,
            parameter_parts=parameter_parts,
            dim=dim,
            units=L // align,
            N=N,
            ALIGN=align,
            ROWS=rows,
            COLUMNS=columns,
        )

    def allocate(self, scan: Scan) -> Partials:
        du = scan.u.new_empty(*self._sequences)
        dz = None if scan.z is None else torch.empty_like(du)
        return Partials(du, torch.empty_like(du), dz, *map(scan.A.new_empty, self._partials))

    def finish(self, scan: Scan, partials: Partials) -> Scan:
        du, d_delta, dz, d_coefficients, d_parameters = partials
        dB = du.new_empty(*self._coefficients)
        dD = None if scan.D is None else torch.empty_like(scan.D)
        d_bias = None if scan.delta_bias is None else torch.empty_like(scan.delta_bias)
        dA, dC = torch.empty_like(scan.A), torch.empty_like(dB)
        self._sum(
            d_coefficients_ptr=d_coefficients,
            d_parameters_ptr=d_parameters,
            dA_ptr=dA,
            dB_ptr=dB,
            dC_ptr=dC,
            dD_ptr=dD,
            d_bias_ptr=d_bias,
        )
        return Scan(du, d_delta, dA, dB, dC, dD, dz, d_bias)


@triton.jit(do_not_specialize=["coefficient_parts", "parameter_parts", "dim", "units"])
def scan_sum(
    d_coefficients_ptr: tl.tensor,
    d_parameters_ptr: tl.tensor,
    dA_ptr: tl.tensor,
    dB_ptr: tl.tensor,
    dC_ptr: tl.tensor,
    dD_ptr: tl.tensor,
    d_bias_ptr: tl.tensor,
    coefficient_parts: tl.tensor,
    parameter_parts: tl.tensor,
    dim: tl.tensor,
    units: tl.tensor,
    N: tl.constexpr,
    ALIGN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The first programs take the parameters, whose sums are the longest, and the rest B and C."""
    program = tl.program_id(0) - tl.cdiv((N + 2) * dim, COLUMNS)
    if program < 0:
        _sum_parameters(d_parameters_ptr, dA_ptr, dD_ptr, d_bias_ptr, parameter_parts, dim, N, ROWS, COLUMNS)
    else:
        size = units.to(tl.int64) * (ALIGN * N)
        blocks = tl.cdiv(size, _BLOCK).to(tl.int32)
        group, i = (program // blocks).to(tl.int64), (program % blocks).to(tl.int64) * _BLOCK
        i += tl.arange(0, _BLOCK)
        partials = d_coefficients_ptr + (group * coefficient_parts * 2 * size + i)
        dB, dC = tl.zeros((_BLOCK,), tl.float32), tl.zeros((_BLOCK,), tl.float32)
        for _ in steps(coefficient_parts, loop_unroll_factor=4):
            dB += tl.load(partials, i < size)
            dC += tl.load(partials + size, i < size)
            partials += 2 * size
        tl.store(dB_ptr + (group * size + i), dB, i < size)
        tl.store(dC_ptr + (group * size + i), dC, i < size)


@triton.jit
def _sum_parameters(
    partials: tl.tensor,
    dA_ptr: tl.tensor,
    dD_ptr: tl.tensor,
    d_bias_ptr: tl.tensor,
    parts: tl.tensor,
    dim: tl.tensor,
    N: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    size, row = (N + 2) * dim, tl.arange(0, ROWS)[:, None]
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    totals = tl.zeros((ROWS, COLUMNS), tl.float32)
    for done in steps(tl.cdiv(parts, ROWS), loop_unroll_factor=8):
        part = done * ROWS + row
        totals += tl.load(
            partials + (part.to(tl.int64) * size + column), (part < parts) & (column < size), 0.0
        )
    total, n, channel = tl.sum(totals, 0), column // dim, column % dim
    tl.store(dA_ptr + (channel * N + n), total, n < N)
    if dD_ptr is not None:
        tl.store(dD_ptr + channel, total, n == N)
    if d_bias_ptr is not None:
        tl.store(d_bias_ptr + channel, total, n == N + 1)
