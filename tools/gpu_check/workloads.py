"""Each operator on Triton or CUDA C++, forward and backward, at a shape given as a tuple."""

import os
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

import fastcrop
from fastcrop.bench.harness.case import Settings
from fastcrop.ops.assignment import assign
from fastcrop.testing import attention_inputs, in_float64, output_and_gradients, scan_inputs, ss2d_inputs

Shape = tuple[int, ...]
Step = Callable[[], dict[str, Tensor]]

REHEARSING = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = torch.device("cpu" if REHEARSING else "cuda")
SETTINGS = Settings(DEVICE, torch.float32 if REHEARSING else torch.bfloat16, quick=REHEARSING)

_DIFFERENTIABLE = {
    "ss2d": (fastcrop.ss2d, ss2d_inputs, "x"),
    "scan": (partial(fastcrop.selective_scan, delta_softplus=True), scan_inputs, "u"),
    "attention": (fastcrop.biased_attention, attention_inputs, "q"),
}


def step(operator: str, shape: Shape, backend: str, dtype: torch.dtype = torch.bfloat16) -> Step:
    """The same values on every backend; the reference gets them in float64."""
    generator = torch.Generator(DEVICE).manual_seed(1)
    noise = partial(torch.randn, generator=generator, device=DEVICE)
    if operator == "assignment":  # distances between boxes; an untrained model's alike boxes take longest
        problems, queries, targets = shape
        cost = (0.3 * noise(problems, queries, 1, 4) - noise(problems, 1, targets, 4)).square().sum(3)
        valid = torch.ones(targets, dtype=torch.bool, device=DEVICE)
        return lambda: {"matches": assign(cost, valid, backend=backend)}
    function, make_inputs, lead = _DIFFERENTIABLE[operator]
    inputs = make_inputs(*shape, dtype=dtype, device=DEVICE)
    width = inputs.get("v", inputs[lead]).shape[-1]
    grad_output = noise(*inputs[lead].shape[:-1], width, dtype=dtype)
    inputs = in_float64(inputs) if backend == "reference" else inputs
    # Training never asks for the prior's gradient.
    fixed = {"prior": inputs.pop("prior")} if operator == "attention" else {}
    return partial(output_and_gradients, partial(function, **fixed, backend=backend), inputs, grad_output)


def shrunk(operator: str, shape: Shape) -> Shape:
    """A small, ragged shape that takes the same compiled kernels."""
    if operator == "ss2d":
        return (1, 1, 2, 5, *shape[4:]) if REHEARSING else (2, 17, 19, *shape[3:])
    if operator == "scan":
        _, _, length, states, _ = shape
        return (
            (1, 3, 64 + length % 8, min(states, 2), 1)
            if REHEARSING
            else (2, 160, 320 + length % 8, states, 2)
        )
    if operator == "attention":
        return (1, 1, 3, 5) if REHEARSING else (2, 2, 131, 261)
    return (1, 3, 2) if REHEARSING else (3, *shape[1:])
