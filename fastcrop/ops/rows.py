"""Reading a slice of a wider projection where it lies, as the fused layers' kernels can."""

from itertools import pairwise

from torch import Tensor


def evenly_spaced_rows(x: Tensor) -> tuple[Tensor, int]:
    """x, copied unless its rows are dense and a fixed distance apart; and that distance."""
    if not x.is_contiguous():
        *outer, (_, step) = zip(x.shape, x.stride(), strict=True)
        moving = [(size, stride) for size, stride in outer if size > 1]
        if step == 1 and moving and all(a == size * b for (_, a), (size, b) in pairwise(moving)):
            return x, moving[-1][1]
    return x.contiguous(), x.shape[-1]
