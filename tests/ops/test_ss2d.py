"""`fastcrop.ss2d` against the float64 reference."""

from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fastcrop
from fastcrop.ops.ss2d import ss2d_planes
from fastcrop.reference.ss2d import ss2d as reference
from fastcrop.testing import exact_results, ss2d_inputs
from tests.numerics import TOLERANCE, assert_all_close, in_float64, output_and_gradients, relative_error

pytestmark = pytest.mark.usefixtures("nan_filled_allocations")


def check(inputs, backend):
    dtype = inputs["x"].dtype
    grad_output = torch.randn(inputs["x"].shape, generator=torch.Generator().manual_seed(1)).to(dtype)
    actual = output_and_gradients(partial(fastcrop.ss2d, backend=backend), inputs, grad_output)
    assert_all_close(
        actual, output_and_gradients(reference, in_float64(inputs), grad_output), TOLERANCE[dtype]
    )
    assert actual["output"].dtype == (torch.float32 if dtype == torch.float16 else dtype)


def test_the_reference_is_four_scans_that_run_on_from_line_to_line():
    inputs = in_float64(ss2d_inputs(1, 2, 3, 2, 1, 2))
    x, x_proj, dt_weight, dt_bias, A_logs, Ds = inputs.values()
    by_row = [(i, j) for i in range(2) for j in range(3)]
    by_column = [(i, j) for j in range(3) for i in range(2)]
    expected = torch.zeros_like(x)
    for k, pixels in enumerate([by_row, by_column, by_row[::-1], by_column[::-1]]):
        h = torch.zeros(2, 2, dtype=torch.float64)
        for i, j in pixels:
            u = x[0, i, j]
            low_rank, B, C = (x_proj[k] @ u).split([1, 2, 2])
            dt = torch.log1p(torch.exp(dt_weight[k] @ low_rank + dt_bias[k]))
            h = torch.exp(-dt[:, None] * A_logs[2 * k : 2 * k + 2].exp()) * h + torch.outer(dt * u, B)
            expected[0, i, j] += h @ C + Ds[2 * k : 2 * k + 2] * u
    assert relative_error(reference(**inputs), expected) < 1e-14


@pytest.mark.parametrize(
    "shape",
    [
        pytest.param((1, 1, 1, 1, 1, 1), id="one of everything"),
        pytest.param((2, 2, 3, 37, 18, 1), id="ragged channels and rank"),
        pytest.param((1, 17, 18, 5, 2, 1), id="four tiles"),
        pytest.param((1, 1, 35, 4, 1, 2), id="one row, more columns than are chained at once"),
        pytest.param((1, 3, 2, 8, 3, 16), id="16 states"),
        pytest.param((1, 2, 2, 3, 1, 19), id="ragged groups of states"),
    ],
)
def test_awkward_sizes(shape, backend, device):
    check(ss2d_inputs(*shape, device=device), backend)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("shape", [(1, 3, 4, 64, 6, 1), (1, 2, 3, 9, 2, 16)], ids=str)
def test_half_precision(shape, dtype, backend, device):
    check(ss2d_inputs(*shape, dtype=dtype, device=device), backend)


def test_random_sizes(backend, device):
    interpreted = backend == "triton" and device == "cpu"
    side, states = st.integers(1, 4 if interpreted else 40), st.integers(1, 9 if interpreted else 20)
    shapes = st.tuples(
        st.integers(1, 2 if interpreted else 5), side, side, st.integers(1, 70), st.integers(1, 20), states
    )

    @settings(max_examples={"cpu": 25, "cuda": 6, "reference": 4, "triton": 3}[backend])
    @given(shapes, st.integers(0, 99))
    def matches(shape, seed):
        check(ss2d_inputs(*shape, device=device, seed=seed), backend)

    matches()


def test_the_most_states(backend, device):
    width = 1 if backend == "triton" and device == "cpu" else 40  # the interpreter takes 256 walks a pass
    inputs = ss2d_inputs(1, 2, width, 3, 1, 256, device=device)
    if width > 1:
        check(inputs, backend)
    else:
        error = relative_error(fastcrop.ss2d(**inputs, backend=backend), reference(**in_float64(inputs)))
        assert error <= TOLERANCE[torch.float32]


@pytest.mark.parametrize("bias", [-17.0, 100.0])
def test_steps_that_a_naive_softplus_loses(bias, backend, device):
    inputs = ss2d_inputs(1, 3, 4, 6, 2, 2, device=device)
    inputs["dt_projs_bias"].fill_(bias)
    inputs["Ds"].zero_()
    inputs["A_logs"] -= 3  # keeps exp(100 A) within fp32's range, and with it A's gradient
    check(inputs, backend)


def test_strong_decay_beside_weak(backend, device):
    inputs = ss2d_inputs(1, 2, 9, 6, 2, 2, device=device)
    inputs["dt_projs_weight"] *= 10
    inputs["A_logs"] += 2
    check(inputs, backend)


@pytest.mark.parametrize("states", [1, 3])
def test_steep_decays_with_large_inputs(states, backend, device):
    inputs = ss2d_inputs(1, 3, 4, 6, 2, states, device=device)
    inputs["x"] *= 300
    inputs["A_logs"][:, 0] = 8
    check(inputs, backend)


@pytest.mark.triton
@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize("backend", ["triton"])
@pytest.mark.parametrize("states", [1, 3])
def test_an_infinite_decay_forgets(states, backend, device):
    inputs = ss2d_inputs(1, 2, 3, 6, 2, states, device=device)
    inputs["A_logs"][::2, 0] = 100  # exp(100) is infinite in fp32
    check(inputs, backend)


def test_planes_add_up_to_the_output(backend, device):
    def merged(**inputs):
        return ss2d_planes(*inputs.values(), backend=backend).sum(0)

    inputs = ss2d_inputs(1, 2, 2, 4, 1, 1, device=device)
    dy = torch.randn_like(inputs["x"])
    assert_all_close(output_and_gradients(merged, inputs, dy), exact_results(reference, inputs, dy), 2e-5)


def test_a_long_memory_stays_accurate():
    inputs = ss2d_inputs(1, 64, 70, 4, 1, 1)
    inputs["dt_projs_bias"].fill_(-9)
    inputs["Ds"].zero_()
    check(inputs, "cpu")


def test_one_state_in_whole_blocks_of_channels():
    check(ss2d_inputs(1, 7, 10, 32, 3, 1), "cpu")  # two chunks take the short path, and the last does not


@pytest.mark.triton
@pytest.mark.parametrize("backend", ["triton"])
def test_the_variant_with_64_bit_strides(backend, device, monkeypatch):
    from fastcrop.triton_kernels.choice.winners import trying
    from fastcrop.triton_kernels.ss2d import portable

    monkeypatch.setattr(portable, "MOST_OFFSET", 1)
    with trying({}):  # plans afresh
        check(ss2d_inputs(1, 2, 3, 4, 1, 1, device=device), backend)


def test_a_float16_sum_past_its_range_is_finite(backend, device):
    inputs = ss2d_inputs(1, 3, 3, 8, 1, 1, dtype=torch.float16, device=device)
    inputs["x"] *= 60
    expected = reference(**in_float64(inputs))
    assert expected.abs().max() > 65504
    assert relative_error(fastcrop.ss2d(**inputs, backend=backend), expected) <= TOLERANCE[torch.float16]


def test_a_nan_reaches_its_own_image_only(backend, device):
    inputs = ss2d_inputs(2, 2, 2, 4, 1, 1, device=device)
    inputs["x"][0, 0, 0, 0] = torch.nan
    output = fastcrop.ss2d(**inputs, backend=backend)
    assert output[0].isnan().all()
    assert output[1].isfinite().all()


def test_any_strides(backend, device):
    def scattered(tensor):
        reverse = list(range(tensor.dim()))[::-1]
        return torch.stack([tensor.permute(reverse)] * 2, dim=-1)[..., 1].permute(reverse)

    inputs = {
        name: scattered(tensor) for name, tensor in ss2d_inputs(2, 2, 3, 5, 2, 2, device=device).items()
    }
    assert not any(tensor.is_contiguous() for tensor in inputs.values())
    check(inputs, backend)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
def test_parameters_of_another_dtype(dtype):
    inputs = ss2d_inputs(1, 4, 5, 8, 2, 2, dtype=torch.bfloat16)
    check({name: tensor if name == "x" else tensor.to(dtype) for name, tensor in inputs.items()}, "cpu")


@pytest.mark.parametrize("threads", [1, 3, 8])
@pytest.mark.parametrize("batch", [1, 2, 25])
def test_any_split_among_threads(threads, batch):
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        check(ss2d_inputs(batch, 5, 7, 70, 3, 2), "cpu")
    finally:
        torch.set_num_threads(before)


def test_the_cpu_kernel_restores_subnormal_arithmetic():
    fastcrop.ss2d(**ss2d_inputs(2, 4, 4, 32, 2, 1), backend="cpu")
    assert (torch.full((1 << 17,), 1e-38) / 100).view(torch.int32).ne(0).all()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
@pytest.mark.parametrize(
    "shape", [(2, 56, 50, 96, 6, 1), (2, 16, 16, 768, 48, 1), (2, 28, 33, 384, 12, 16)], ids=str
)
@pytest.mark.parametrize("gpu_backend", ["triton", "cuda"])
def test_full_size_layers(shape, dtype, gpu_backend):
    check(ss2d_inputs(*shape, dtype=dtype, device="cuda"), gpu_backend)


@pytest.mark.gpu
@pytest.mark.alone
@pytest.mark.parametrize("gpu_backend", ["triton", "cuda"])
def test_offsets_past_32_bits(gpu_backend):
    if torch.cuda.mem_get_info()[0] < 48e9:
        pytest.skip("needs 48 GB of GPU memory")
    one = ss2d_inputs(1, 128, 128, 96, 6, 1, dtype=torch.bfloat16, device="cuda")
    output = fastcrop.ss2d(**{**one, "x": one["x"].expand(1400, -1, -1, -1)}, backend=gpu_backend)
    assert output.numel() > 2**31
    assert relative_error(output[-1:], fastcrop.ss2d(**one, backend=gpu_backend)) <= TOLERANCE[torch.bfloat16]
