"""The scan's tensors, and the states that forward keeps for backward. This module does not need Triton.

`checkpoints` is flat, and holds (planes, batch, dim, chunks, N). Its first plane is the state that enters
each chunk, and is all that most backends use. The tuned backward passes restart more
often: plane p is the state p * CHUNK / PLANES steps into each chunk. Every Triton forward pass fills
the planes that it is given, so it suits every backward pass.
"""

from typing import NamedTuple

from torch import Tensor

CHUNK = 64  # steps
PLANES = 4
TUNED_STATES = (1, 4, 8, 16)  # the values of N for which there may be more than one plane


class Scan(NamedTuple):
    """For a backend, u, delta, B, C and z share a dtype and have unit stride along L; their other
    strides are free. A, D and delta_bias are contiguous, and at least fp32. No size is zero."""

    u: Tensor  # (batch, dim, L)
    delta: Tensor  # like u
    A: Tensor  # (dim, N)
    B: Tensor  # (batch, groups, N, L)
    C: Tensor  # like B
    D: Tensor | None  # (dim,)
    z: Tensor | None  # like u
    delta_bias: Tensor | None  # (dim,)


class Given(NamedTuple):
    """The gradients that a backward kernel starts from.

    A forward pass gives an empty one, as Triton 3.6 cannot ask `is None` of a tuple that holds None.
    """

    dy: Tensor | None = None
    d_last_state: Tensor | None = None


def plane_size(batch: int, dim: int, length: int, states: int) -> int:
    return batch * dim * ((length + CHUNK - 1) // CHUNK) * states
