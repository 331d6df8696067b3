import pytest
import torch
import torch.nn.functional as F

from fastcrop.ops.gelu import bias_gelu
from fastcrop.testing import exact_results
from tests.numerics import assert_all_close, output_and_gradients

pytestmark = pytest.mark.usefixtures("nan_filled_allocations")


def definition(x, bias):
    return F.gelu(x + bias)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("shape", [(3,), (2, 16), (3, 331, 50)])
def test_it_matches_float64(monkeypatch, backend, shape):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    inputs, dy = {"x": 2 * torch.randn(shape), "bias": torch.randn(shape[-1])}, torch.randn(shape)
    actual = output_and_gradients(lambda x, bias: torch.ops.fastcrop.bias_gelu(x, bias, backend), inputs, dy)
    assert_all_close(actual, exact_results(definition, inputs, dy), 1e-6)


def test_the_bias_s_gradient_does_not_drift_over_many_rows():
    inputs, dy = {"x": torch.ones(50_001, 3), "bias": torch.randn(3)}, torch.full((50_001, 3), 0.1)
    assert_all_close(output_and_gradients(bias_gelu, inputs, dy), exact_results(definition, inputs, dy), 5e-6)


def test_every_value_and_slope_is_close():
    x = torch.cat([torch.linspace(-20, 20, 4001), torch.tensor([-3e38, -1e9, 1e9, 1e30, torch.nan])])
    inputs = {"x": x, "bias": torch.zeros_like(x)}
    actual = output_and_gradients(bias_gelu, inputs, torch.ones_like(x))
    expected = exact_results(definition, inputs, torch.ones_like(x))
    torch.testing.assert_close(actual, expected, rtol=3e-7, atol=5e-7, equal_nan=True, check_dtype=False)


def test_opcheck():
    x, bias = torch.randn(2, 5, requires_grad=True), torch.randn(5, requires_grad=True)
    torch.library.opcheck(torch.ops.fastcrop.bias_gelu, (x, bias, None))


def test_a_bias_of_another_width_is_refused():
    for function in bias_gelu, lambda *tensors: torch.ops.fastcrop.bias_gelu(*tensors, None):
        with pytest.raises(ValueError, match=r"bias must have shape \(5\)"):
            function(torch.ones(2, 5), torch.ones(4))
