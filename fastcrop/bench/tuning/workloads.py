"""What is timed: a call of one operator, forward and backward."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch

from fastcrop.bench.operators import OPERATORS, Shape, Work
from fastcrop.bench.suites.ss2d import stage

# At batch 16: VMamba-T at 512 px and its 16-state ancestor at 224 px, a Mamba block, and AesCrop's decoder.
# Every other row of the benchmarks is held out.
PUBLISHED_SHAPES: dict[str, list[Shape]] = {
    "ss2d": [*(stage(i, 16, 512, 1)[:-1] for i in range(4)), *(stage(i, 16, 224, 16)[:-1] for i in range(4))],
    "selective_scan": [
        *((16, 384 << i, 3136 >> 2 * i, states, 4) for states in (1, 16) for i in (0, 2)),
        (8, 1536, 2048, 16, 1),
    ],
    "biased_attention": [(16, 8, 90, 256), (2, 8, 900, 4096)],
    "norm": [(16, 128 >> i, 128 >> i, 96 << i) for i in range(4)],
    "depthwise_conv": [(16, 128 >> i, 128 >> i, 96 << i) for i in range(4)],
    "causal_conv1d": [(8, 1536, 2048)],
    "assign": [(96, 90, 37)],
}


class Workload(NamedTuple):
    operator: str
    label: str
    dtype: torch.dtype
    prepare: Callable[[torch.device], Work]  # allocates the inputs

    def __str__(self) -> str:
        return f"{self.operator} {self.label}"


def workload(operator: str, shape: Shape, dtype: torch.dtype) -> Workload:
    return Workload(
        operator, "x".join(map(str, shape)), dtype, partial(OPERATORS[operator].work, shape, dtype)
    )


def published(dtype: torch.dtype) -> Iterator[Workload]:
    return (
        workload(operator, shape, dtype) for operator, shapes in PUBLISHED_SHAPES.items() for shape in shapes
    )
