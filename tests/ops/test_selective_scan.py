"""`fastcrop.selective_scan` against the float64 reference."""

import cmath
import math
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fastcrop
from fastcrop.ops.backends import BackendError
from fastcrop.ops.selective_scan.arguments import Scan
from fastcrop.reference.selective_scan import selective_scan as reference
from fastcrop.testing import scan_inputs
from tests.numerics import TOLERANCE, assert_all_close, in_float64, output_and_gradients, relative_error

pytestmark = pytest.mark.usefixtures("nan_filled_allocations")


def check(inputs, backend, *, softplus=True, through_last_state=False, fp32_output=False):
    """Compares y, the last state and every gradient."""
    dtype, states = inputs["u"].dtype, {}

    def scan(name, function, **tensors):
        y, states[name] = function(**tensors, delta_softplus=softplus)
        return y + states[name].sum(-1, keepdim=True).to(y.dtype) if through_last_state else y

    ours = partial(fastcrop.selective_scan, return_last_state=True, fp32_output=fp32_output, backend=backend)
    grad_output = torch.randn(inputs["u"].shape, generator=torch.Generator().manual_seed(1)).to(dtype)
    actual = output_and_gradients(partial(scan, "actual", ours), inputs, grad_output)
    expected = output_and_gradients(partial(scan, "expected", reference), in_float64(inputs), grad_output)
    assert_all_close(
        actual | {"last": states["actual"]}, expected | {"last": states["expected"]}, TOLERANCE[dtype]
    )
    assert actual["output"].dtype == (torch.float32 if fp32_output else dtype)
    assert states["actual"].dtype == torch.float32


def test_the_reference_by_hand():
    one = partial(torch.tensor, dtype=torch.float64)
    u, delta, B, C = one([[[2, 3]]]), one([[[0.5, 0.25]]]), one([[[5, 7]]]), one([[[11, 13]]])
    y, last = reference(u, delta, one([[-4]]), B, C, D=one([0.1]), delta_bias=one([0.25]))
    h = 0.75 * 5 * 2 * cmath.exp(0.5 * -4).real + 0.5 * 7 * 3
    assert y.flatten().tolist() == pytest.approx([11 * 7.5 + 0.2, 13 * h + 0.3], rel=1e-14)
    assert float(last) == pytest.approx(h, rel=1e-14)


@pytest.mark.parametrize(
    ("shape", "gated"),
    [
        pytest.param((1, 1, 1, 1), False, id="one of everything"),
        pytest.param((2, 6, 49, 4, 2), True, id="49, grouped and gated"),
        pytest.param((1, 37, 196, 1), False, id="196, ragged channels"),
        pytest.param((1, 3, 257, 2), True, id="257, split into chunks"),
        pytest.param((2, 1, 260, 1), False, id="split, in a batch"),
        pytest.param((1, 4, 64, 8), False, id="one whole chunk"),
        pytest.param((1, 2, 70, 16), False, id="16 states"),
    ],
)
def test_awkward_sizes_with_a_large_bias(shape, gated, backend, device):
    inputs = scan_inputs(*shape, gated=gated, device=device)
    inputs["delta_bias"][::2] += 6  # padding that got a step of its own would show
    check(inputs, backend)


def is_interpreted(backend, device):
    return backend == "triton" and device == "cpu"


@pytest.mark.parametrize("shape", [(1, 3, 2049, 1), (1, 3, 67, 256)], ids=str)
def test_the_longest_and_widest(shape, backend, device):
    inputs = scan_inputs(*shape, device=device)
    if is_interpreted(backend, device):  # too slow there: just past the 16 chunks that are chained at once
        inputs = scan_inputs(1, 3, min(shape[2], 1025), min(shape[3], 17))
    check(inputs, backend)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("length", "fp32_output"), [(72, False), (68, True), (9, False)])
def test_half_precision(length, fp32_output, dtype, backend, device):
    check(
        scan_inputs(1, 6, length, 2, gated=True, dtype=dtype, device=device), backend, fp32_output=fp32_output
    )


def test_random_sizes_and_options(backend, device):
    small = is_interpreted(backend, device)

    @settings(max_examples=5 if small else 20 if backend != "reference" else 8)
    @given(st.data())
    def matches(data):
        def size(most, most_if_small):
            return data.draw(st.integers(1, most_if_small if small else most))

        groups = size(3, 2)
        inputs = scan_inputs(
            size(3, 1), groups * size(40, 9), size(300, 140), size(9, 3), groups, gated=True, device=device
        )
        for name in data.draw(st.sets(st.sampled_from(["D", "z", "delta_bias"]))):
            del inputs[name]
        check(inputs, backend, through_last_state=data.draw(st.booleans()))

    matches()


def test_without_softplus_states_may_grow(backend, device):
    inputs = scan_inputs(1, 5, 70, 2, device=device)
    inputs["delta"] *= 0.1
    inputs["delta_bias"] *= 0.01
    inputs["A"][::2] *= -1
    check(inputs, backend, softplus=False)


@pytest.mark.parametrize("form_of_B", ["constant", "shared", "grouped"])
@pytest.mark.parametrize("form_of_C", ["constant", "shared"])
def test_every_form_of_B_and_C(form_of_B, form_of_C, backend, device):
    inputs = scan_inputs(1, 4, 5, 2, 2, device=device)
    for name, form in {"B": form_of_B, "C": form_of_C}.items():
        inputs[name] = {
            "constant": torch.randn_like(inputs["A"]),
            "shared": inputs[name][:, 0],
            "grouped": inputs[name],
        }[form]
    check(inputs, backend)


@pytest.mark.parametrize("bias", [-17.0, 100.0])
def test_steps_that_a_naive_softplus_loses(bias, backend, device):
    inputs = scan_inputs(1, 3, 70, 2, device=device)
    del inputs["D"]
    inputs["delta_bias"].fill_(bias)
    inputs["A"] /= 20  # keeps exp(100 A) within fp32's range, and with it A's gradient
    check(inputs, backend)


def test_decays_that_underflow_beside_weak_ones(backend, device):
    inputs = scan_inputs(1, 3, 9, 2, device=device)
    inputs["A"][1, 0] = -1e4
    check(inputs, backend)


def test_steep_decays_beside_weak_ones_with_large_inputs(backend, device):
    inputs = scan_inputs(1, 3, 70, 2, gated=True, device=device)
    inputs |= {name: inputs[name] * 300 for name in ["u", "delta", "B", "C", "z"]}
    inputs["A"] *= torch.tensor([math.exp(8), 1e-4], device=device)
    check(inputs, backend)


def test_a_long_sequence_split_with_a_gradient_through_its_last_state(backend, device):
    inputs = scan_inputs(1, 2, 260, 1, device=device)
    inputs["A"] /= 100  # so that it reaches the first chunk
    check(inputs, backend, through_last_state=True)


def test_a_nan_made_on_a_gpu_is_not_lost(backend, device):
    inputs = scan_inputs(1, 2, 4, 1, device=device)
    inputs["A"].view(torch.int32)[0] = 0x7FFFFFFF
    y = fastcrop.selective_scan(**inputs, delta_softplus=True, backend=backend)
    assert y[0, 0].isnan().all()
    assert y[0, 1].isfinite().all()


def test_float16_past_its_range_with_fp32_output(backend, device):
    inputs = scan_inputs(1, 4, 20, 1, dtype=torch.float16, device=device)
    inputs |= {name: inputs[name] * 100 for name in "uBC"}
    expected = reference(**in_float64(inputs), delta_softplus=True)[0]
    assert expected.abs().max() > 65504
    y = fastcrop.selective_scan(**inputs, delta_softplus=True, fp32_output=True, backend=backend)
    assert relative_error(y, expected) <= TOLERANCE[torch.float16]


def test_loss_scaling_overflows_nothing_on_the_way(backend, device):
    """dy is far past fp16's range while every gradient is within it."""
    inputs = scan_inputs(1, 4, 20, 2, dtype=torch.float16, device=device)
    del inputs["D"]
    inputs |= {name: inputs[name] / 50 for name in "uBC"}
    dy = 2**20 * torch.randn(1, 4, 20)
    ours = partial(fastcrop.selective_scan, delta_softplus=True, fp32_output=True, backend=backend)
    expected = output_and_gradients(
        lambda **t: reference(**t, delta_softplus=True)[0], in_float64(inputs), dy
    )
    assert_all_close(output_and_gradients(ours, inputs, dy), expected, TOLERANCE[torch.float16])


def test_views_of_one_projection(backend, device):
    inputs = scan_inputs(2, 5, 12, 2, gated=True, device=device)
    inputs["B"], inputs["C"] = torch.randn(2, 12, 7, device=device).mT[:, 3:].chunk(2, dim=1)
    inputs["u"], inputs["z"] = torch.randn(2, 10, 15, device=device)[..., 3:].chunk(2, dim=1)
    inputs["delta"] = torch.randn(5, 2, 12, device=device).transpose(0, 1)
    inputs["A"] = inputs["A"].T.contiguous().T
    check(inputs, backend)


def test_half_precision_rows_that_overlap(backend, device):
    inputs = scan_inputs(1, 3, 9, 1, dtype=torch.bfloat16, device=device)
    inputs["u"] = inputs["u"].flatten(1)[:, :11].unfold(1, 9, 1)
    check(inputs, backend)


@pytest.mark.triton
def test_triton_declines_more_steps_than_it_can_count():
    from fastcrop.triton_kernels.dispatch.selective_scan import forward

    u = torch.empty(1, 1, 2**31, device="meta")
    scan = Scan(u, u, u[0, :, :1], u[None], u[None], None, None, None)
    with pytest.raises(NotImplementedError, match="32 bits"):
        forward(u, scan, True, u, u, u)


def test_mixed_dtypes_are_computed_in_fp32(backend, device):
    inputs = scan_inputs(1, 4, 9, 2, device=device)
    check(inputs | {"u": inputs["u"].bfloat16(), "B": inputs["B"].half()}, backend)


@pytest.mark.parametrize("threads", [1, 3, 8])
def test_any_split_among_threads(threads):
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        check(scan_inputs(2, 140, 150, 9, 2, gated=True), "cpu")
    finally:
        torch.set_num_threads(before)


def test_complex_A_takes_the_reference():
    u, delta, B, C = (
        torch.tensor([[[2.0, 3]]]),
        torch.ones(1, 1, 2),
        torch.tensor([[[1.0, 2, 3, 4]]]),
        torch.tensor([[1j]]),
    )
    A = torch.tensor([[-1 + 2j]])
    first = 2 * (1 + 2j)
    second = cmath.exp(-1 + 2j) * first + 3 * (3 + 4j)
    y, last = fastcrop.selective_scan(u, delta, A, B, C, return_last_state=True)
    assert y.flatten().tolist() == pytest.approx([2 * (1j * first).real, 2 * (1j * second).real], rel=1e-6)
    assert complex(last) == pytest.approx(second, rel=1e-6)
    with pytest.raises(BackendError, match="complex"):
        fastcrop.selective_scan(u, delta, A, B, C, backend="cpu")


@pytest.mark.gpu
@pytest.mark.parametrize("gpu_backend", ["triton", "cuda"])
@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
@pytest.mark.parametrize("shape", [(1, 384, 3136, 1, 4), (32, 768, 196, 16, 4), (64, 768, 49, 1, 4)], ids=str)
def test_full_size_layers(shape, dtype, gpu_backend):
    check(scan_inputs(*shape, dtype=dtype, device="cuda"), gpu_backend)


@pytest.mark.gpu
@pytest.mark.alone
@pytest.mark.parametrize("gpu_backend", ["triton", "cuda"])
def test_offsets_past_32_bits(gpu_backend):
    if torch.cuda.mem_get_info()[0] < 24e9:
        pytest.skip("needs 24 GB of GPU memory")
    one = scan_inputs(1, 512, 4096, 1, dtype=torch.bfloat16, device="cuda")
    many = {name: t.repeat(1030, *[1] * (t.dim() - 1)) if t.dim() > 2 else t for name, t in one.items()}
    scan = partial(fastcrop.selective_scan, delta_softplus=True, backend=gpu_backend)
    y = scan(**many)
    assert y.numel() > 2**31
    assert relative_error(y[-1:], scan(**one)) <= TOLERANCE[torch.bfloat16]
