"""The fused layers' kernels as they are compiled: results, races, addresses, spills and recompilation."""

import pytest
import torch

from fastcrop.testing import output_and_gradients
from tests.ops.fused_inputs import add_norm_case, convolution_case, norm_case

pytestmark = pytest.mark.triton

NORM, CONVOLUTION = ["norm_forward", "norm_backward"], ["convolve"] * 3
# Each takes a batch and two more sizes.
CASES = {
    "add and norm": (NORM, lambda *size, dtype: add_norm_case((*size, 96), dtype)),
    "merge, norm and gate": (NORM, lambda *size, dtype: norm_case((*size, 96), dtype, planes=4)),
    "3x3": (CONVOLUTION, lambda n, *size, dtype: convolution_case("half of a map", n, size, 48, dtype)),
    "channels last": (
        CONVOLUTION,
        lambda n, *size, dtype: convolution_case("channels last", n, size, 48, dtype),
    ),
    "steps last": (CONVOLUTION, lambda n, *size, dtype: convolution_case("steps last", n, size, 6, dtype)),
}


def on_one_multiprocessor(*arguments):
    """There each program takes several tiles, even of a small input."""
    from fastcrop.triton_kernels.choice import gpu
    from fastcrop.triton_kernels.choice.plans import forget_plans

    small = gpu()._replace(multiprocessors=1)
    with pytest.MonkeyPatch.context() as patch:
        for package in "norm", "convolution":
            patch.setattr(f"fastcrop.triton_kernels.{package}.launch.gpu", lambda: small)
        forget_plans()
        try:
            return output_and_gradients(*arguments)
        finally:
            forget_plans()


@pytest.mark.parametrize("name", CASES)
def test_compiled_kernels_match_float64_and_serve_every_size(simulator, name):
    kernels, make = CASES[name]
    case = make(3, 5, 7, dtype=torch.bfloat16)
    run = simulator.call(on_one_multiprocessor, case.function, case.inputs, case.dy)
    case.check(run.result)
    assert run.kernels == kernels
    assert [launch.spilled for launch in run.launches] == [0] * len(kernels)

    for size in (1, 1, 2), (16, 16, 16):
        case = make(*size, dtype=torch.bfloat16)
        other = simulator.gradients(case.function, case.inputs, case.dy, execute=False)
        assert [launch.hash for launch in other.launches] == [launch.hash for launch in run.launches]
