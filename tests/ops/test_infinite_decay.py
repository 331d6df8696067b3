"""An A of minus infinity forgets the state at once. Results are the limit of ever more negative A."""

from functools import partial

import pytest
import torch

import fastcrop
from fastcrop.reference.selective_scan import selective_scan as reference_scan
from fastcrop.reference.ss2d import ss2d as reference_ss2d
from fastcrop.testing import TOLERANCE, exact_results, output_and_gradients, scan_inputs, ss2d_inputs
from tests.numerics import assert_all_close

pytestmark = pytest.mark.parametrize("states", [1, 3])


def check(function, reference, inputs, name, infinite, finite, shape):
    d_out, every_other = torch.randn(shape), inputs[name].view(-1)[::2]
    every_other.fill_(finite)
    expected = exact_results(reference, inputs, d_out)
    every_other.fill_(infinite)
    assert_all_close(output_and_gradients(function, inputs, d_out), expected, TOLERANCE[torch.float32])


def test_selective_scan(backend, device, states):
    inputs = scan_inputs(1, 4, 67, states, device=device)
    scan = partial(fastcrop.selective_scan, delta_softplus=True, backend=backend)

    def reference(**given):
        return reference_scan(**given, delta_softplus=True)[0]

    check(scan, reference, inputs, "A", -torch.inf, -1e12, inputs["u"].shape)


@pytest.mark.filterwarnings("ignore:overflow:RuntimeWarning")
def test_ss2d(backend, device, states):
    inputs = ss2d_inputs(1, 3, 3, 4, 2, states, device=device)
    core = partial(fastcrop.ss2d, backend=backend)
    check(core, reference_ss2d, inputs, "A_logs", 100.0, 28.0, inputs["x"].shape)  # exp(100) overflows
