"""Each operator with its reference and seeded inputs, for whatever runs them all in turn."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from fastcrop import testing
from fastcrop.ops import attention, convolution, norm, selective_scan, ss2d
from fastcrop.ops.assignment import operator as assignment
from fastcrop.ops.backends import Backends
from fastcrop.reference.attention import biased_attention as reference_attention
from fastcrop.reference.convolution import causal_conv1d as reference_conv1d
from fastcrop.reference.convolution import depthwise_conv2d as reference_conv2d
from fastcrop.reference.norm import norm as reference_norm
from fastcrop.reference.selective_scan import selective_scan as reference_scan
from fastcrop.reference.ss2d import ss2d as reference_ss2d

Shape = tuple[int, ...]
Results = dict[str, Tensor]
Work = Callable[[], Results]

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def half_precision() -> torch.dtype:
    """The 16-bit dtype that this GPU trains in."""
    return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16


class Operator(NamedTuple):
    backends: Backends
    function: Callable[..., Tensor]
    reference: Callable[..., Tensor]
    inputs: Callable[..., dict[str, Tensor]]  # of a shape
    constants: tuple[str, ...] = ()  # inputs whose gradient training never asks for

    def work(
        self, shape: Shape, dtype: torch.dtype, device: torch.device, backend: str | None = None
    ) -> Work:
        """Forward and backward, on the same values whatever the device."""
        inputs = self.inputs(*shape, dtype=dtype, device=device)
        return self._work(partial(self.function, backend=backend), inputs, dtype)

    def exact(self, shape: Shape, dtype: torch.dtype, device: torch.device) -> Results:
        """What `work` should give, from the reference in float64."""
        inputs = testing.in_float64(self.inputs(*shape, dtype=dtype, device=device))
        return self._work(self.reference, inputs, dtype)()

    def _work(self, function: Callable[..., Tensor], inputs: Results, dtype: torch.dtype) -> Work:
        function = partial(function, **{name: inputs.pop(name) for name in self.constants})
        leaves = [tensor.requires_grad_() for tensor in inputs.values()]
        grad_output = None

        def work() -> Results:
            nonlocal grad_output
            output = function(**inputs)
            if not leaves:
                return {"output": output}
            if grad_output is None:
                noise = torch.randn(output.shape, generator=torch.Generator().manual_seed(1))
                grad_output = noise.to(dtype).to(output)
            grads = torch.autograd.grad(output, leaves, grad_output)
            return {"output": output.detach(), **dict(zip(inputs, grads, strict=True))}

        return work


def _assign(cost: Tensor, backend: str | None = "reference") -> Tensor:
    valid = torch.ones(cost.shape[-1], dtype=torch.bool, device=cost.device)
    return assignment.assign(cost, valid, backend=backend)


OPERATORS = {
    "ss2d": Operator(ss2d.backends, ss2d.ss2d, reference_ss2d, testing.ss2d_inputs),
    "selective_scan": Operator(
        selective_scan.backends,
        partial(selective_scan.selective_scan, delta_softplus=True),
        lambda **tensors: reference_scan(**tensors, delta_softplus=True)[0],
        testing.scan_inputs,
    ),
    "biased_attention": Operator(
        attention.backends,
        attention.biased_attention,
        reference_attention,
        testing.attention_inputs,
        ("prior",),
    ),
    "norm": Operator(norm.backends, norm.norm, reference_norm, testing.norm_inputs),
    "depthwise_conv": Operator(
        convolution.backends,
        partial(convolution.depthwise_conv2d, silu=True),
        partial(reference_conv2d, silu=True),
        testing.conv2d_inputs,
    ),
    "causal_conv1d": Operator(
        convolution.backends,
        partial(convolution.causal_conv1d, silu=True),
        partial(reference_conv1d, silu=True),
        testing.conv1d_inputs,
    ),
    "assign": Operator(assignment.backends, _assign, _assign, testing.assignment_inputs, ("cost",)),
}

# As VMamba-T's third stage, its 16-state ancestor's, AesCrop's decoder and a Mamba block call them.
USUAL_CALLS: list[tuple[str, Shape]] = [
    ("ss2d", (16, 32, 32, 384, 24, 1)),
    ("ss2d", (16, 14, 14, 768, 24, 16)),
    ("selective_scan", (16, 1536, 1024, 1, 4)),
    ("selective_scan", (16, 3072, 196, 16, 4)),
    ("biased_attention", (16, 8, 90, 256)),
    ("norm", (16, 32, 32, 384)),
    ("depthwise_conv", (16, 32, 32, 384)),
    ("causal_conv1d", (8, 1536, 2048)),
]
