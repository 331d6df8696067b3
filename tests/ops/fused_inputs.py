"""Seeded calls of the fused layers' functions, each with the float64 definition that it must match."""

from functools import partial
from typing import Any, NamedTuple

import torch

from fastcrop.ops.convolution import causal_conv1d, depthwise_conv2d
from fastcrop.ops.norm import add_norm, norm
from fastcrop.reference import convolution as plain_convolution
from fastcrop.reference import norm as plain_norm
from fastcrop.testing import TOLERANCE, exact_results, output_and_gradients
from tests.numerics import assert_all_close


class Case(NamedTuple):
    function: Any  # of the inputs by name, and `backend`
    definition: Any
    inputs: dict
    dy: torch.Tensor
    dtype: torch.dtype

    def run(self, backend, device="cpu"):
        inputs = {name: tensor.to(device) for name, tensor in self.inputs.items()}
        return output_and_gradients(partial(self.function, backend=backend), inputs, self.dy)

    def check(self, results):
        assert_all_close(results, exact_results(self.definition, self.inputs, self.dy), TOLERANCE[self.dtype])


def noise(seed=0, device="cpu"):
    generator = torch.Generator().manual_seed(seed)
    return lambda *shape: torch.randn(shape, generator=generator).to(device)


def _parameters(draw, width, names):
    return {name: draw(width) + (name == "weight") for name in names}


def _add_norm(x, residual=None, *, scale, **options):
    scale = None if scale is None else scale.to(x.device)
    return torch.stack(add_norm(x, residual, scale=scale, **options))


def _plain_add_norm(x, residual=None, *, scale, **options):
    total = plain_norm.residual_sum(x, residual, scale)
    return torch.stack([plain_norm.norm(total, **options), total])


def add_norm_case(
    shape, dtype=torch.float32, stream=torch.float32, *, scaled=True, rms=False, parameters=("weight", "bias")
):
    """Without a `stream` dtype there is no residual, and the sum is float32."""
    draw = noise()
    inputs = {"x": draw(*shape).to(dtype), **_parameters(draw, shape[-1], parameters)}
    if stream:
        inputs["residual"] = (3 + draw(*shape)).to(stream)
    options = {"scale": (torch.arange(shape[0]) + 2) % 3 * 0.625 if scaled else None, "rms": rms}
    function = partial(_add_norm, **options, residual_dtype=stream or torch.float32)
    coarsest = dtype if dtype != torch.float32 else stream or dtype
    return Case(function, partial(_plain_add_norm, **options), inputs, draw(2, *shape), coarsest)


def _norm(function, x, projection=None, **options):
    return function(x, gate=None if projection is None else projection.chunk(2, dim=-1)[1], **options)


def _plain_norm(x, merge, **options):
    return plain_norm.norm(x.sum(0) if merge else x, **options)


def norm_case(shape, dtype=torch.float32, *, gate="silu", planes=0, rms=False, parameters=("weight", "bias")):
    """The gate is half of a projection, as in a layer."""
    draw = noise()
    inputs = {
        "x": draw(*[planes] * bool(planes), *shape).to(dtype),
        **_parameters(draw, shape[-1], parameters),
    }
    if gate:
        inputs["projection"] = 2 * draw(*shape[:-1], 2 * shape[-1]).to(dtype)
    options = {"silu": gate == "silu", "rms": rms, "merge": planes > 0}
    functions = (partial(_norm, function, **options) for function in (norm, _plain_norm))
    return Case(*functions, inputs, draw(*shape), dtype)


# From the tensor that is differentiated to the convolution's input.
LAYOUTS = {
    "map": lambda x: x,
    "half of a map": lambda x: x.chunk(2, dim=-1)[1],
    "channels-first map": lambda x: x.permute(0, 2, 3, 1),
    "steps last": lambda x: x,
    "channels outermost": lambda x: x.chunk(2)[1].transpose(0, 1),
    "channels last": lambda x: x.chunk(2, dim=-1)[1].mT,
}


def _convolve(function, layout, x, **options):
    return function(LAYOUTS[layout](x), **options)


def convolution_case(layout, batch, size, channels, dtype=torch.float32, *, taps=4, silu=True, bias=True):
    """`size` is a map's (H, W), and their product a sequence's length."""
    draw, length = noise(), size[0] * size[1]
    stored = {
        "map": (batch, *size, channels),
        "half of a map": (batch, *size, 2 * channels),
        "channels-first map": (batch, channels, *size),
        "steps last": (batch, channels, length),
        "channels outermost": (2 * channels, batch, length),
        "channels last": (batch, length, 2 * channels),
    }[layout]
    if "map" in layout:
        functions, filters = (depthwise_conv2d, plain_convolution.depthwise_conv2d), (1, 3, 3)
    else:
        functions, filters = (causal_conv1d, plain_convolution.causal_conv1d), (taps,)
    inputs = {"x": draw(*stored).to(dtype), "weight": draw(channels, *filters) / 2}
    inputs |= _parameters(draw, channels, ["bias"] * bias)
    dy = draw(*LAYOUTS[layout](inputs["x"]).shape)
    return Case(
        *(partial(_convolve, function, layout, silu=silu) for function in functions), inputs, dy, dtype
    )
