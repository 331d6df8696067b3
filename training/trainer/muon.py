"""Muon (Jordan et al., 2024): momentum, with each matrix's step made orthogonal.

PyTorch's own cannot skip a step without a host read, takes no convolutions, and iterates in bfloat16, which
most CPUs emulate.
"""

import torch
from torch import Tensor, nn

_MOMENTUM = 0.95


def suits_muon(name: str, parameter: nn.Parameter) -> bool:
    """A backbone's dense layers and convolutions, but not those with only a few inputs, as the first has."""
    return name.startswith("backbone.") and name.endswith(".weight") and parameter.shape[1:2] > (3,)


class Muon:
    """A step is about as large as AdamW's at the same `rate`."""

    def __init__(self, weights: list[nn.Parameter], weight_decay: float, device: torch.device) -> None:
        self.momenta = {weight: torch.zeros_like(weight) for weight in weights if weight.requires_grad}
        self.weight_decay, self.rate = weight_decay, torch.zeros((), device=device)

    @torch.no_grad()
    def step(self, finite: Tensor) -> None:
        """Changes nothing unless `finite`."""
        for weight, momentum in self.momenta.items():
            if weight.grad is not None:
                gradient = torch.where(finite, weight.grad, momentum)
                momentum.lerp_(gradient, 1 - _MOMENTUM)
                step = _orthogonal(gradient.lerp(momentum, _MOMENTUM).flatten(1))
                step = 0.2 * max(step.shape) ** 0.5 * step.reshape(weight.shape)
                weight.sub_(self.rate * finite * step.add_(weight, alpha=self.weight_decay))


def _orthogonal(matrix: Tensor) -> Tensor:
    """Five Newton-Schulz steps take the singular values near 1."""
    if matrix.shape[0] > matrix.shape[1]:
        return _orthogonal(matrix.T).T
    matrix = matrix / (matrix.norm() + 1e-7)
    for _ in range(5):
        gram = matrix @ matrix.T
        matrix = torch.addmm(
            matrix, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), matrix, beta=3.4445
        )
    return matrix
