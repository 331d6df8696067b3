"""One call of each operator, at any batch and size, for the tests that hold for all of them."""

import pytest
import torch
from torch import nn

import fastcrop
from fastcrop.testing import attention_inputs, scan_inputs, ss2d_inputs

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


every_call = pytest.mark.parametrize(
    "call",
    [Core().eval(), Scan().eval(), Attention().eval()],
    ids=["ss2d", "selective_scan", "biased_attention"],
)


def dynamic_shapes(call, inputs):
    return {name: dict.fromkeys(call.free_sizes.get(name, ()), FREE) for name in inputs}
