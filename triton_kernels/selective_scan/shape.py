"""All that the choice of a scan's kernels depends on, and what a family of kernels offers."""

import math
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from fastcrop.triton_kernels.common import disguise
from fastcrop.triton_kernels.selective_scan.arguments import Scan, plane_size


class Strides(NamedTuple):
    """Each sequence's strides. `y` describes dy in a backward pass."""

    u: Any
    delta: Any
    B: Any
    C: Any
    z: Any  # None without a gate
    y: Any


class Shape(NamedTuple):
    batch: int
    dim: int
    groups: int
    N: int
    L: int
    dtype: torch.dtype
    y_dtype: torch.dtype
    softplus: bool
    has_D: bool
    has_bias: bool
    strides: Strides

    @classmethod
    def of(cls, description: tuple[Any, ...]) -> "Shape":
        (batch, groups, states, length), dim, *options, strides = description
        return cls._make((batch, dim, groups, states, length, *options, Strides._make(strides)))

    @property
    def gated(self) -> bool:
        return self.strides.z is not None

    @property
    def plane(self) -> int:
        return plane_size(self.batch, self.dim, self.L, self.N)

    @property
    def outer_strides(self) -> Strides:
        """All but the last stride of each sequence, with 0 where the size is 1 and the stride arbitrary."""
        sizes = {3: (self.batch, self.dim), 4: (self.batch, self.groups, self.N)}
        return Strides._make(
            strides and tuple(s if n > 1 else 0 for n, s in zip(sizes[len(strides)], strides, strict=False))
            for strides in self.strides
        )

    @property
    def align(self) -> int:
        """8, 4 or 1, whichever first divides L and every stride."""
        align = math.gcd(8, self.L, *(s for strides in self.outer_strides for s in strides or ()))
        return 1 if align == 2 else align  # one variant fewer to compile

    def kernel_strides(self, align: int) -> Strides:
        """`outer_strides` in units of `align`, for a kernel to `reveal`. An absent gate's are zeros."""
        return Strides._make(
            tuple(disguise(s // align) for s in strides or (0, 0)) for strides in self.outer_strides
        )


def describe(scan: Scan, softplus: bool, y: Tensor) -> tuple[Any, ...]:
    """A `Shape`'s contents in plain tuples, which every call can afford to make."""
    u, delta, _, B, C, D, z, bias = scan
    strides = (
        u.stride(),
        delta.stride(),
        B.stride(),
        C.stride(),
        None if z is None else z.stride(),
        y.stride(),
    )
    return B.shape, u.shape[1], u.dtype, y.dtype, softplus, D is not None, bias is not None, strides


class Plan(Protocol):
    """The launches for one `Shape`. The operator's module describes their arguments."""

    def forward(self, scan: Scan, y: Tensor, last_state: Tensor, checkpoints: Tensor) -> None: ...

    def backward(self, scan: Scan, dy: Tensor, d_last_state: Tensor | None, checkpoints: Tensor) -> Scan: ...
