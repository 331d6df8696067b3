"""Seeded inputs for the operators, scaled like a trained model's, and comparison with a float64 reference."""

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


def exact_results(
    reference: Callable[..., Tensor], inputs: Mapping[str, Tensor], grad_output: Tensor
) -> dict[str, Tensor]:
    """`output_and_gradients` in float64, on the CPU."""
    exact = in_float64({name: tensor.cpu() for name, tensor in inputs.items()})
    return output_and_gradients(reference, exact, grad_output)


def ss2d_inputs(
    batch: int,
    height: int,
    width: int,
    channels: int,
    rank: int,
    states: int,
    *,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    seed: int = 0,
) -> dict[str, Tensor]:
    """x has `dtype`; the parameters stay fp32, as under autocast."""
    generator = torch.Generator().manual_seed(seed)

    def noise(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32).to(device)

    return {
        "x": noise(batch, height, width, channels).to(dtype),
        "x_proj_weight": noise(4, rank + 2 * states, channels) / channels**0.5,
        "dt_projs_weight": noise(4, channels, rank) / rank**0.5,
        "dt_projs_bias": noise(4, channels) - 2,
        "A_logs": 0.5 * noise(4 * channels, states),
        "Ds": 0.1 * noise(4 * channels),  # small, so that the scan dominates the output
    }


def attention_inputs(
    batch: int,
    heads: int,
    queries: int,
    keys: int,
    size: int = 64,
    value_size: int = 32,
    *,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    seed: int = 0,
) -> dict[str, Tensor]:
    """q, k and v are split into heads as a layer splits them; the prior stays fp32."""
    generator = torch.Generator().manual_seed(seed)

    def split_heads(length: int, head_size: int) -> Tensor:
        return (
            torch.randn(batch, length, heads, head_size, generator=generator, dtype=torch.float32)
            .to(device, dtype)
            .transpose(1, 2)
        )

    return {
        "q": split_heads(queries, size),
        "k": split_heads(keys, size),
        "v": split_heads(keys, value_size),
        "prior": (0.01 + torch.rand(batch, keys, generator=generator, dtype=torch.float32)).to(device),
    }


def scan_inputs(
    batch: int,
    dim: int,
    length: int,
    states: int,
    groups: int = 1,
    *,
    gated: bool = False,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    seed: int = 0,
) -> dict[str, Tensor]:
    """For `delta_softplus=True`. A, D and the bias stay fp32."""
    generator = torch.Generator().manual_seed(seed)

    def noise(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32).to(device)

    inputs = {name: noise(batch, dim, length).to(dtype) for name in ["u", "delta", *["z"] * gated]}
    inputs |= {name: noise(batch, groups, states, length).to(dtype) for name in "BC"}
    return inputs | {
        "A": -(0.5 * noise(dim, states)).exp(),
        "D": 0.1 * noise(dim),
        "delta_bias": noise(dim) - 2,
    }
