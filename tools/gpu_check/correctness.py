"""Items that check each kernel once at full size, before anything is timed."""

import pytest

from fastcrop.bench.harness.swapping import environment
from fastcrop.bench.operators import OPERATORS, USUAL_CALLS, Shape
from fastcrop.testing import TOLERANCE, worst_error
from tools.gpu_check.settings import DEVICE, REHEARSING, SETTINGS, each_call

# The float64 reference holds every state, so the longest sequences come in a small batch.
_LONGEST = [("ss2d", (2, 128, 128, 96, 6, 1)), ("selective_scan", (2, 384, 3136, 16, 4))]


@pytest.mark.filterwarnings("error:fastcrop is using its portable kernels")
@pytest.mark.parametrize("kernels", ["tuned", "portable"])
@each_call(USUAL_CALLS + _LONGEST)
def test_is_right(operator: str, shape: Shape, kernels: str) -> None:
    """The CUDA C++ kernels go with the portable ones, to share their reference."""
    call, backends = OPERATORS[operator], ["triton"]
    if kernels == "portable" and "cuda" in call.backends.modules and not REHEARSING:
        backends.append("cuda")
    expected = call.exact(shape, SETTINGS.dtype, DEVICE)
    with environment({"FASTCROP_KERNELS": kernels}):
        errors = {
            backend: worst_error(call.work(shape, SETTINGS.dtype, DEVICE, backend)(), expected)
            for backend in backends
        }
    assert all(error <= TOLERANCE[SETTINGS.dtype] for error in errors.values()), errors
