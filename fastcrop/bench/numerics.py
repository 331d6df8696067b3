"""Comparing results with a float64 reference."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

TOLERANCE = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2.5e-2}


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """Norm of the difference over the norm; NaN if either holds a NaN, which fails any bound."""
    actual, expected = actual.detach().double(), expected.detach().to(actual.device, torch.float64)
    return float((actual - expected).norm() / expected.norm().clamp(min=1e-30))


def output_and_gradients(
    function: Callable[..., Tensor], inputs: Mapping[str, Tensor], grad_output: Tensor
) -> dict[str, Tensor]:
    """Run `function(**inputs)` forward and backward; returns the output and each gradient by name."""
    leaves = {name: tensor.detach().requires_grad_() for name, tensor in inputs.items()}
    output = function(**leaves)
    grads = torch.autograd.grad(output, list(leaves.values()), grad_output.to(output))
    return {"output": output.detach(), **dict(zip(leaves, grads, strict=True))}


def in_float64(inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor.double() for name, tensor in inputs.items()}
