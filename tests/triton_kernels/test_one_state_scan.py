"""The compiled N = 1 kernels of `selective_scan`, in the simulator."""

from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fastcrop
from fastcrop.reference.selective_scan import selective_scan as reference
from fastcrop.testing import TOLERANCE, exact_results, scan_inputs
from tests.numerics import assert_all_close

pytestmark = pytest.mark.triton

FP32, BF16, FP16 = torch.float32, torch.bfloat16, torch.float16
TUNED = ["one_state_scan_forward", "one_state_scan_backward"]


def _joined(scan, softplus, **inputs):
    """y and the last state as one tensor, so that gradients flow through both."""
    y, last_state = scan(**inputs, delta_softplus=softplus)
    return torch.cat([y.to(last_state.dtype), last_state], dim=2)


_ours = partial(fastcrop.selective_scan, return_last_state=True)


def check(simulator, inputs, softplus=True, scan=_ours, tuned=TUNED, **options):
    (batch, dim, length), dtype = inputs["u"].shape, inputs["u"].dtype
    dy = torch.randn(batch, dim, length + 1, generator=torch.Generator().manual_seed(1)).to(dtype)
    run = simulator.gradients(
        partial(_joined, partial(_dense_gradient, scan), softplus), inputs, dy, **options
    )
    assert [name for name in run.kernels if name.startswith("one_state")] == tuned
    expected = exact_results(partial(_joined, reference, softplus), inputs, dy)
    assert_all_close(run.result, expected, TOLERANCE[dtype])
    return run


def _dense_gradient(scan, **inputs):
    """Or y's would be a slice of the joined one, with odd strides."""
    y, last_state = scan(**inputs)
    y.register_hook(torch.Tensor.contiguous)
    return y, last_state


def test_the_count(simulator):
    inputs = scan_inputs(1, 64, 512, 1, dtype=BF16)
    assert check(simulator, inputs).total() / inputs["u"].numel() <= 80


def test_only_y_has_a_gradient(simulator):
    inputs = scan_inputs(2, 64, 72, 1, 2, dtype=BF16)
    run = simulator.gradients(partial(fastcrop.selective_scan, delta_softplus=True), inputs, inputs["u"])
    expected = exact_results(lambda **exact: reference(**exact, delta_softplus=True)[0], inputs, inputs["u"])
    assert run.kernels[:2] == TUNED
    assert_all_close(run.result, expected, TOLERANCE[BF16])


def gated(batch=1, width=20, groups=2, length=76):
    """They share one compilation while the length is four more than a multiple of eight."""
    inputs = scan_inputs(batch, width * groups, length, 1, groups, gated=True)
    inputs["A"] /= 8  # so that states outlast a strip
    return inputs


def test_random_sizes_compile_nothing(simulator):
    def compiled(*size):
        return [launch.hash for launch in check(simulator, gated(*size), sm=86).launches]

    first = compiled(1, 1, 1, 4)

    @settings(max_examples=6)
    @given(st.integers(1, 3), st.integers(1, 70), st.integers(1, 4), st.integers(0, 24))
    def matches(batch, width, groups, eighths):
        assert compiled(batch, width, groups, 8 * eighths + 4) == first

    matches()


@pytest.mark.parametrize(
    ("name", "value"), [("A", -3000.0), ("delta_bias", -17.0), ("delta_bias", 100.0)], ids=str
)
def test_extreme_decays_and_steps(simulator, name, value):
    inputs = gated()
    inputs[name].fill_(value)
    inputs["D"].zero_()
    if name == "A":
        inputs["delta"] *= 8
        inputs["u"] *= 300
    check(simulator, inputs, sm=86)


def test_halves_of_one_array(simulator):
    inputs = gated(batch=2)
    inputs["u"], inputs["z"] = torch.cat([inputs["u"], inputs["z"]], dim=1).chunk(2, dim=1)
    check(simulator, inputs, sm=86)


def test_an_odd_length_with_no_options(simulator):
    inputs = scan_inputs(2, 48, 49 + 64, 1, dtype=FP16)
    inputs["delta"] = inputs["delta"].abs() / 8
    del inputs["D"], inputs["delta_bias"]
    check(simulator, inputs, softplus=False, sm=80)


def _with_u_off_16_bytes(u, **inputs):
    return _ours(torch.cat([u.new_zeros(1), u.flatten()])[1:].view_as(u), **inputs)


def test_an_input_that_starts_anywhere_takes_the_portable_kernels(simulator):
    check(simulator, scan_inputs(1, 32, 8, 1, dtype=BF16), scan=_with_u_off_16_bytes, tuned=[])
