"""One call of each operator, at any batch and size, for the tests that hold for all of them."""

import pytest
import torch
from torch import nn

import fastcrop
from fastcrop.ops.backends import requested_backend
from fastcrop.ops.convolution import causal_conv1d, depthwise_conv2d
from fastcrop.ops.gelu import bias_gelu
from fastcrop.ops.norm import add_norm, norm
from fastcrop.testing import attention_inputs, scan_inputs, ss2d_inputs
from tests.ops.fused_inputs import noise

FREE = torch.export.Dim.DYNAMIC


class Core(nn.Module):
    free_sizes = {"x": (0, 1, 2)}  # noqa: RUF012

    def inputs(self, batch, size, **options):
        return ss2d_inputs(batch, size, size + 1, 6, 2, 3, **options)

    def forward(self, x, x_proj_weight, dt_projs_weight, dt_projs_bias, A_logs, Ds):
        return fastcrop.ss2d(x, x_proj_weight, dt_projs_weight, dt_projs_bias, A_logs, Ds)


class Scan(nn.Module):
    free_sizes = {"u": (0, 2), "delta": (0, 2), "z": (0, 2), "B": (0, 3), "C": (0, 3)}  # noqa: RUF012

    def inputs(self, batch, size, **options):
        return scan_inputs(batch, 6, size**2, 4, 2, gated=True, **options)

    def forward(self, u, delta, z, B, C, A, D, delta_bias):
        y, last_state = fastcrop.selective_scan(u, delta, A, B, C, D, z, delta_bias, True, True)
        return torch.cat([y, last_state], dim=2)


class Attention(nn.Module):
    free_sizes = {"q": (0, 2), "k": (0, 2), "v": (0, 2), "prior": (0, 1)}  # noqa: RUF012

    def inputs(self, batch, size, **options):
        return attention_inputs(batch, 2, size, size + 3, 8, 4, **options)

    def forward(self, q, k, v, prior):
        return fastcrop.biased_attention(q, k, v, prior)


class AddNorm(nn.Module):
    free_sizes = {"x": (0, 1), "residual": (0, 1)}  # noqa: RUF012

    def inputs(self, batch, size, **options):
        return _noise(x=(batch, size, 6), residual=(batch, size, 6), weight=(6,), bias=(6,), **options)

    def forward(self, x, residual, weight, bias):
        return torch.cat(add_norm(x, residual, weight, bias, backend=_kernel(x)), dim=2)


class GatedNorm(nn.Module):
    free_sizes = {"x": (0, 1), "gate": (0, 1)}  # noqa: RUF012

    def inputs(self, batch, size, **options):
        return _noise(x=(batch, size, 6), gate=(batch, size, 6), weight=(6,), **options)

    def forward(self, x, gate, weight):
        return norm(x, weight, gate=gate, rms=True, backend=_kernel(x))


class Depthwise(nn.Module):
    free_sizes = {"x": (0, 1, 2)}  # noqa: RUF012

    def inputs(self, batch, size, **options):
        return _noise(x=(batch, size, size + 1, 6), weight=(6, 1, 3, 3), bias=(6,), **options)

    def forward(self, x, weight, bias):
        return depthwise_conv2d(x, weight, bias, silu=True)


class Causal(nn.Module):
    free_sizes = {"x": (0, 2)}  # noqa: RUF012

    def inputs(self, batch, size, **options):
        return _noise(x=(batch, 6, size**2), weight=(6, 4), bias=(6,), **options)

    def forward(self, x, weight, bias):
        return causal_conv1d(x, weight, bias, silu=True)


class Gelu(nn.Module):
    free_sizes = {"x": (0, 1)}  # noqa: RUF012

    def inputs(self, batch, size, **options):
        return _noise(x=(batch, size, 6), bias=(6,), **options)

    def forward(self, x, bias):
        return bias_gelu(x, bias)


def _kernel(x):
    """Unless it is asked for, the CPU's norm leaves small tensors to PyTorch."""
    return requested_backend() or ("cpu" if x.is_cpu else None)


def _noise(seed=0, device="cpu", **shapes):
    draw = noise(seed, device)
    return {name: draw(*shape) for name, shape in shapes.items()}


def _each(**calls):
    return pytest.mark.parametrize("call", [call().eval() for call in calls.values()], ids=list(calls))


_CORES = {"ss2d": Core, "selective_scan": Scan, "biased_attention": Attention}
every_call = _each(**_CORES)
# The fused layers' functions become PyTorch's own operators when they are traced or exported.
every_call_and_fused_layer = _each(
    **_CORES, add_norm=AddNorm, norm=GatedNorm, conv2d=Depthwise, causal_conv1d=Causal, bias_gelu=Gelu
)


def dynamic_shapes(call, inputs):
    return {name: dict.fromkeys(call.free_sizes.get(name, ()), FREE) for name in inputs}
