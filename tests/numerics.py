"""Comparing results with a float64 reference."""

import torch

TOLERANCE = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2.5e-2}


def relative_error(actual, expected):
    """Norm of the difference over the norm; NaN if either holds a NaN, which fails any bound."""
    actual, expected = actual.detach().double().cpu(), expected.detach().double().cpu()
    return float((actual - expected).norm() / expected.norm().clamp(min=1e-30))


def assert_all_close(actual, expected, tolerance):
    """Compare two dicts of tensors, naming each one that is off."""
    assert {k: v.shape for k, v in actual.items()} == {k: v.shape for k, v in expected.items()}
    errors = {name: relative_error(actual[name], expected[name]) for name in expected}
    assert {name: error for name, error in errors.items() if not error <= tolerance} == {}


def output_and_gradients(function, inputs, grad_output):
    """Run `function(**inputs)` forward and backward; returns the output and each gradient by name."""
    leaves = {name: tensor.detach().requires_grad_() for name, tensor in inputs.items()}
    output = function(**leaves)
    grads = torch.autograd.grad(output, list(leaves.values()), grad_output.to(output))
    return {"output": output.detach(), **dict(zip(leaves, grads, strict=True))}


def in_float64(inputs):
    return {name: tensor.double() for name, tensor in inputs.items()}
