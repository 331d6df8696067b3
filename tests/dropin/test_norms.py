"""mamba_ssm's norms under both of their module names, and the block that uses them."""

from importlib import import_module

import pytest
import torch
import torch.nn.functional as F

from fastcrop.testing import exact_results
from tests.numerics import TOLERANCE, assert_all_close, output_and_gradients

pytestmark = pytest.mark.usefixtures("installed")
OLD, NEW = "mamba_ssm.ops.triton.layernorm", "mamba_ssm.ops.triton.layer_norm"
EPS = 0.25


def plain(x, weight, bias, residual, rms):
    total = x + residual
    centred = total if rms else total - total.mean(-1, keepdim=True)
    return torch.stack(
        [centred * (centred.square().mean(-1, keepdim=True) + EPS).rsqrt() * weight + bias, total]
    )


@pytest.mark.parametrize(
    ("module", "function", "rest", "rms"),
    [
        (OLD, "layer_norm_fn", (EPS, True, False), False),
        (OLD, "layer_norm_fn", (EPS, True, False, True), True),
        (OLD, "rms_norm_fn", (True, False, EPS), True),
        (NEW, "layer_norm_fn", (None, None, None, EPS, 0.0, None, True), False),
        (NEW, "rms_norm_fn", (None, None, None, EPS, 0.0, None, True), True),
    ],
)
def test_each_positional_order(module, function, rest, rms):
    function, dy = getattr(import_module(module), function), torch.randn(2, 2, 5, 7)
    inputs = {
        "x": torch.randn(2, 5, 7),
        "weight": torch.randn(7),
        "bias": torch.randn(7),
        "residual": torch.randn(2, 5, 7),
    }
    actual = output_and_gradients(lambda **given: torch.stack(function(*given.values(), *rest)), inputs, dy)
    expected = exact_results(lambda **given: plain(**given, rms=rms), inputs, dy)
    assert_all_close(actual, expected, TOLERANCE[torch.float32])


@pytest.mark.parametrize("module", [OLD, NEW])
def test_the_dtypes(module):
    norm, x = import_module(module).RMSNorm(7, EPS), torch.randn(2, 7)

    def dtypes(*args, **options):
        return [result.dtype for result in norm(*args, prenorm=True, **options)]

    assert list(norm.state_dict()) == ["weight"]
    torch.testing.assert_close(norm(x), F.rms_norm(x, [7], eps=EPS))
    assert dtypes(x.half()) == [torch.float16] * 2
    assert dtypes(x.half(), residual_in_fp32=True) == dtypes(x.half(), x) == [torch.float16, torch.float32]
    assert dtypes(x.half(), x.half(), residual_in_fp32=True) == [torch.float16] * 2
    with torch.autocast("cpu"):
        assert dtypes(x) == [torch.float32] * 2


def test_the_rare_options():
    function = import_module(NEW).layer_norm_fn
    (x, x1, residual), (weight, weight1, bias1), scale = (
        torch.randn(3, 2, 5, 7),
        torch.randn(3, 7),
        torch.rand(2, 5),
    )
    y, y1, total, mask, mask1 = function(
        x, weight, None, residual, x1, weight1, bias1, EPS, 0.5, prenorm=True, return_dropout_mask=True
    )
    assert 0.2 < (mask != mask1).float().mean() < 0.8
    torch.testing.assert_close(total, 2 * (x * mask + x1 * mask1) + residual)
    torch.testing.assert_close(y, F.layer_norm(total, [7], weight, None, EPS))
    torch.testing.assert_close(y1, F.layer_norm(total, [7], weight1, bias1, EPS))
    torch.testing.assert_close(
        function(x, weight, None, rowscale=scale, prenorm=True)[1], x * scale[..., None]
    )


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("rms", [False, True])
def test_the_block(rms, fused):
    simple = import_module("mamba_ssm.modules.mamba_simple")
    block = simple.Block(8, simple.Mamba, simple.RMSNorm if rms else torch.nn.LayerNorm, fused)
    x, residual = torch.randn(2, 2, 5, 8)
    torch.testing.assert_close(block(x, residual), (block.mixer(block.norm(x + residual)), x + residual))
