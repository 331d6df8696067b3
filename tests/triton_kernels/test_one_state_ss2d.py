"""The compiled N = 1 kernels of `ss2d`, in the simulator. Each width, rank and dtype costs a compilation."""

from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fastcrop
from fastcrop.ops.ss2d import ss2d_planes
from fastcrop.reference.ss2d import ss2d as reference
from fastcrop.testing import TOLERANCE, exact_results, output_and_gradients, ss2d_inputs, worst_error
from tests.numerics import assert_all_close

pytestmark = pytest.mark.triton

FP32, BF16, FP16 = torch.float32, torch.bfloat16, torch.float16
SM = {BF16: 90, FP32: 80, FP16: 86}
TUNED = ["one_state_ss2d_forward", "one_state_ss2d_backward"]


def first_stage(*size, dtype=BF16):
    return ss2d_inputs(*size, 96, 6, 1, dtype=dtype)


def noise_like(x):
    return torch.randn(x.shape, generator=torch.Generator().manual_seed(1)).to(x.dtype)


def check(simulator, inputs, function=fastcrop.ss2d, tuned=TUNED, at_least=0.0, **options):
    dtype, dy = inputs["x"].dtype, noise_like(inputs["x"])
    run = simulator.gradients(function, inputs, dy, **{"sm": SM[dtype], **options})
    assert [name for name in run.kernels if name.startswith("one_state")] == tuned
    assert_all_close(run.result, exact_results(reference, inputs, dy), max(TOLERANCE[dtype], at_least))
    return run


def test_the_counts(simulator):
    inputs = first_stage(1, 24, 32)
    run, elements = check(simulator, inputs), inputs["x"].numel()
    assert len(run.kernels) == 6  # beside two matrix products
    assert run.total() / (4 * elements) <= 80
    assert (run.total("global_loaded") + run.total("global_stored")) / elements <= 110


@pytest.mark.parametrize(
    ("shape", "dtype", "sm"),
    [
        pytest.param((3, 7, 7, 128, 48), BF16, 80, id="four warps, B and C in a chunk of their own"),
        pytest.param((2, 9, 5, 40, 15), FP16, 86, id="ragged channels, B and C in two chunks"),
        pytest.param((2, 6, 7, 56, 24), FP32, 90, id="fp32 in four warps"),
    ],
)
def test_widths_and_ranks(simulator, shape, dtype, sm):
    check(simulator, ss2d_inputs(*shape, 1, dtype=dtype), sm=sm)


@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
def test_random_sizes_compile_nothing(simulator, dtype):
    def compiled(*size):
        inputs = first_stage(*size, dtype=dtype)
        inputs["A_logs"] -= 2  # so that states outlast a strip
        return [launch.hash for launch in check(simulator, inputs).launches]

    first = compiled(1, 1, 1)

    @settings(max_examples=5)
    @given(st.integers(1, 5), st.integers(1, 9), st.integers(1, 9))
    def matches(batch, height, width):
        assert compiled(batch, height, width) == first

    matches()


def test_images_share_programs_only_when_the_gpu_is_full(simulator):
    inputs = first_stage(5, 7, 7)
    default, forced = (check(simulator, inputs, kernels=kernels) for kernels in (None, "tuned"))
    assert [run.launches[1].grid[0] for run in (default, forced)] == [5 * 4 * 3, 4 * 3]


def _infinite_decays(inputs):
    inputs["A_logs"][::2] = 100


def _tiny_steps(inputs):
    inputs["dt_projs_bias"].fill_(-17)
    inputs["Ds"].zero_()


def _huge_steps(inputs):
    inputs["dt_projs_bias"].fill_(100)
    inputs["A_logs"] -= 3


@pytest.mark.parametrize("spoil", [_infinite_decays, _tiny_steps, _huge_steps])
def test_extreme_decays_and_steps(simulator, spoil):
    inputs = first_stage(1, 5, 8, dtype=FP32)
    spoil(inputs)
    check(simulator, inputs)


def test_steep_decays_with_large_inputs_are_as_accurate_as_on_the_cpu(simulator):
    """Rounding the projection to fp32 already costs more than the usual tolerance."""
    inputs = first_stage(1, 5, 8, dtype=FP32)
    inputs["x"] *= 300
    inputs["A_logs"].fill_(8)
    dy = noise_like(inputs["x"])
    on_the_cpu = output_and_gradients(partial(fastcrop.ss2d, backend="cpu"), inputs, dy)
    check(simulator, inputs, at_least=2 * worst_error(on_the_cpu, exact_results(reference, inputs, dy)))


def test_a_nan_stays_in_its_image_when_a_strip_holds_several(simulator):
    inputs = first_stage(3, 3, 5)
    dy = noise_like(inputs["x"])
    clean = simulator.gradients(fastcrop.ss2d, inputs, dy).result
    inputs["x"][1, 0, 0, 0] = dy[1, 2, 4, 0] = torch.nan
    spoilt = simulator.gradients(fastcrop.ss2d, inputs, dy).result
    for name in "output", "x":
        assert spoilt[name][1].isnan().all()
        assert torch.equal(spoilt[name][::2], clean[name][::2])


def _from_planes(**inputs):
    planes = ss2d_planes(*inputs.values())
    assert len(planes) == 4
    return planes.sum(0)


def test_planes_are_left_unmerged(simulator):
    assert len(check(simulator, first_stage(2, 3, 4), _from_planes).kernels) == 5


def _off_16_bytes(x, **parameters):
    return fastcrop.ss2d(torch.cat([x.new_zeros(1), x.flatten()])[1:].view_as(x), **parameters)


def test_an_x_that_starts_anywhere(simulator):
    check(simulator, first_stage(1, 2, 3), _off_16_bytes)


def _inference_and_training(inputs):
    return fastcrop.ss2d(**inputs), output_and_gradients(fastcrop.ss2d, inputs, inputs["x"])["output"]


def test_inference_is_the_same_kernel_without_its_states(simulator):
    run = simulator.call(_inference_and_training, first_stage(2, 4, 5))
    inference, training = (launch for launch in run.launches if launch.name == TUNED[0])
    assert torch.equal(*run.result)
    assert inference.hash == training.hash
    assert inference.counts["global_stored"] < training.counts["global_stored"]


def _keeping_no_states(**inputs):
    return torch.ops.fastcrop.ss2d(*inputs.values(), None)[0]


def test_backward_without_states_takes_the_portable_kernels(simulator):
    check(simulator, first_stage(1, 3, 2), _keeping_no_states, TUNED[:1])
