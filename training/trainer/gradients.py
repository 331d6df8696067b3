"""Adding up the gradients of several processes."""

import torch
from torch import Tensor, nn

from fastcrop.training.runtime import processes

_ALIGNMENT = 4  # elements, for the optimiser's vector loads


class SharedGradients:
    """Keeps every gradient in one buffer that never moves, so that CUDA graphs can fill and read it."""

    def __init__(self, parameters: list[nn.Parameter]) -> None:
        sizes = [-(-parameter.numel() // _ALIGNMENT) * _ALIGNMENT for parameter in parameters]
        self._buffer = parameters[0].new_zeros(sum(sizes))
        for parameter, part in zip(parameters, self._buffer.split(sizes), strict=True):
            parameter.grad = part.as_strided(parameter.shape, parameter.stride())

    def clear(self) -> None:
        self._buffer.zero_()

    def add_up(self, losses: dict[str, Tensor]) -> dict[str, Tensor]:
        """Sums the gradients over the processes, and returns the sums of `losses`."""
        processes.total(self._buffer)
        return dict(zip(losses, processes.total(torch.stack(list(losses.values()))), strict=True))
