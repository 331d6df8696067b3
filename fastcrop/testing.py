"""Seeded inputs for the operators, scaled like a trained model's, and comparison with a float64 reference.

Activations have the dtype that is asked for. Parameters stay fp32, as under autocast.
"""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

Device = torch.device | str

TOLERANCE = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2.5e-2}


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """Norm of the difference over the norm; NaN if either holds a NaN, which fails any bound."""
    actual, expected = actual.detach().double(), expected.detach().to(actual.device, torch.float64)
    return float((actual - expected).norm() / expected.norm().clamp(min=1e-30))


def worst_error(actual: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> float:
    errors = torch.tensor([relative_error(actual[name], expected[name]) for name in expected])
    return float(errors.max())  # unlike Python's max, this keeps a NaN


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


class _Noise:
    """The same values on every device, from a generator of its own."""

    def __init__(self, device: Device, seed: int) -> None:
        self.device, self.generator = device, torch.Generator().manual_seed(seed)

    def __call__(self, *shape: int, draw: Callable[..., Tensor] = torch.randn) -> Tensor:
        return draw(shape, generator=self.generator, dtype=torch.float32).to(self.device)


def ss2d_inputs(
    batch: int,
    height: int,
    width: int,
    channels: int,
    rank: int,
    states: int,
    *,
    dtype: torch.dtype = torch.float32,
    device: Device = "cpu",
    seed: int = 0,
) -> dict[str, Tensor]:
    noise = _Noise(device, seed)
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
    device: Device = "cpu",
    seed: int = 0,
) -> dict[str, Tensor]:
    """q, k and v are split into heads as a layer splits them; the prior stays fp32."""
    noise = _Noise(device, seed)
    return {
        "q": noise(batch, queries, heads, size).to(dtype).transpose(1, 2),
        "k": noise(batch, keys, heads, size).to(dtype).transpose(1, 2),
        "v": noise(batch, keys, heads, value_size).to(dtype).transpose(1, 2),
        "prior": 0.01 + noise(batch, keys, draw=torch.rand),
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
    device: Device = "cpu",
    seed: int = 0,
) -> dict[str, Tensor]:
    """For `delta_softplus=True`."""
    noise = _Noise(device, seed)
    inputs = {name: noise(batch, dim, length).to(dtype) for name in ["u", "delta", *["z"] * gated]}
    inputs |= {name: noise(batch, groups, states, length).to(dtype) for name in "BC"}
    return inputs | {
        "A": -(0.5 * noise(dim, states)).exp(),
        "D": 0.1 * noise(dim),
        "delta_bias": noise(dim) - 2,
    }


def norm_inputs(*shape: int, dtype: torch.dtype = torch.float32, device: Device = "cpu") -> dict[str, Tensor]:
    noise = _Noise(device, 0)
    return {"x": noise(*shape).to(dtype), "weight": 1 + noise(shape[-1]) / 4, "bias": noise(shape[-1]) / 4}


def conv2d_inputs(
    batch: int, height: int, width: int, channels: int, *, dtype: torch.dtype, device: Device = "cpu"
) -> dict[str, Tensor]:
    noise = _Noise(device, 0)
    x = noise(batch, height, width, channels).to(dtype)
    return {"x": x, "weight": noise(channels, 1, 3, 3) / 3, "bias": noise(channels) / 3}


def conv1d_inputs(
    batch: int, dim: int, length: int, *, dtype: torch.dtype, device: Device = "cpu"
) -> dict[str, Tensor]:
    noise = _Noise(device, 0)
    return {"x": noise(batch, dim, length).to(dtype), "weight": noise(dim, 4) / 2, "bias": noise(dim) / 2}


def assignment_inputs(
    problems: int, queries: int, targets: int, *, dtype: torch.dtype, device: Device = "cpu"
) -> dict[str, Tensor]:
    """Distances between boxes, always in fp32. An untrained model's alike boxes take longest."""
    noise = _Noise(device, 0)
    return {"cost": (0.3 * noise(problems, queries, 1, 4) - noise(problems, 1, targets, 4)).square().sum(3)}
