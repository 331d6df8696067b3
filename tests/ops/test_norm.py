import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fastcrop.ops.norm import add_norm, backends, norm
from fastcrop.reference import norm as plain
from tests.numerics import relative_error
from tests.ops.fused_inputs import add_norm_case, norm_case

pytestmark = pytest.mark.usefixtures("nan_filled_allocations")

DTYPES = st.sampled_from([torch.float32, torch.bfloat16, torch.float16])
SHAPES = st.tuples(st.integers(1, 3), st.integers(1, 7), st.sampled_from([5, 16, 24, 33, 96, 130]))
PARAMETERS = st.sampled_from([("weight", "bias"), ("weight",), ("bias",), ()])


@pytest.fixture(params=["reference", "fallback", "cpu", pytest.param("triton", marks=pytest.mark.triton)])
def backend(request, monkeypatch):
    """The fallback is the reference inside the operator, which a call reaches when a kernel fails."""
    if request.param == "fallback":
        monkeypatch.setattr("fastcrop.ops.norm.functions.takes_plain_form", lambda *_: False)
        return "reference"
    return request.param


@settings(max_examples=20)
@given(SHAPES, DTYPES, st.sampled_from(["float32", "same", None]), st.booleans(), st.booleans(), PARAMETERS)
def test_add_norm_matches_float64(backend, device, shape, dtype, stream, scaled, rms, parameters):
    stream = {"float32": torch.float32, "same": dtype, None: None}[stream]
    case = add_norm_case(shape, dtype, stream, scaled=scaled, rms=rms, parameters=parameters)
    case.check(case.run(backend, device))


@settings(max_examples=20)
@given(
    SHAPES, DTYPES, st.sampled_from(["silu", "linear", None]), st.integers(0, 5), st.booleans(), PARAMETERS
)
def test_gated_norm_matches_float64(backend, device, shape, dtype, gate, planes, rms, parameters):
    case = norm_case(shape, dtype, gate=gate, planes=planes, rms=rms, parameters=parameters)
    case.check(case.run(backend, device))


@pytest.mark.parametrize("shape", [(7,), (2, 1025), (1, 4097)])
def test_one_row_and_wide_rows(backend, device, shape):
    case = norm_case(shape)
    case.check(case.run(backend, device))


def test_threads_share_the_rows_and_repeat_their_sums(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    case = add_norm_case((5, 211, 50))
    case.check(results := case.run("cpu"))
    torch.testing.assert_close(case.run("cpu"), results, rtol=0, atol=0)


def test_a_large_mean_does_not_swamp_the_variance(backend, device):
    x = 1000 + torch.randn(3, 40, device=device)
    assert relative_error(norm(x, backend=backend), plain.norm(x.double())) < 2e-4


def test_a_16_bit_sum_is_normalised_as_it_is_stored(backend, device):
    x, residual = (torch.randn(2, 3, 40, device=device).add(mean).bfloat16() for mean in (0, 30))
    y, total = add_norm(x, residual, dtype=torch.float32, backend=backend)
    assert relative_error(y, plain.norm(total.double())) < 2e-5


def test_extreme_gates_and_no_eps_stay_finite(backend, device):
    x = torch.randn(3, 5, device=device, requires_grad=True)
    gate = torch.tensor([-1e4, -100, 0, 100, 1e4], device=device).repeat(3, 1).requires_grad_()
    weight = torch.ones(5, device=device, requires_grad=True)
    y = norm(x, weight, gate=gate, eps=0, backend=backend)
    assert all(t.isfinite().all() for t in (y, *torch.autograd.grad(y.sum(), (x, gate, weight))))


def test_a_nan_stays_in_its_row(backend, device):
    x = torch.randn(3, 20, device=device)
    x[1, 19] = torch.nan
    assert norm(x, backend=backend).isnan().sum(1).tolist() == [0, 20, 0]


@pytest.mark.parametrize("used", [0, 1])
def test_either_output_alone_is_differentiable(backend, device, used):
    x, residual, dy = (torch.randn(2, 3, 8, device=device, requires_grad=True) for _ in range(3))
    expected = (plain.norm(x + residual), x + residual)[used]
    actual = add_norm(x, residual, backend=backend)[used]
    torch.testing.assert_close(*(torch.autograd.grad(y, (x, residual), dy) for y in (actual, expected)))


def test_dtypes_follow_autocast_and_the_residual(backend, device):
    x, residual = torch.randn(2, 8, device=device).bfloat16(), torch.randn(2, 8, device=device)

    def dtypes(*tensors, **options):
        return [tensor.dtype for tensor in add_norm(*tensors, **options, backend=backend)]

    assert dtypes(x, residual) == [torch.bfloat16, torch.float32]
    assert dtypes(x, None) == [torch.bfloat16] * 2
    assert dtypes(x, None, residual_dtype=torch.float32, dtype=torch.float16) == [
        torch.float16,
        torch.float32,
    ]
    with torch.autocast(device, torch.float16):
        assert dtypes(residual, residual) == [torch.float16, torch.float32]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("x", [1.0]),
        ("residual", torch.ones(2, 1, 8)),
        ("residual", 1.0),
        ("weight", torch.ones(7)),
        ("bias", torch.ones(8, device="meta")),
        ("scale", torch.ones(3)),
        ("scale", torch.ones(2, requires_grad=True)),
        ("eps", -1),
        ("dtype", torch.int32),
        ("backend", "x"),
    ],
)
def test_a_bad_argument_is_named(name, value):
    with pytest.raises((TypeError, ValueError), match=f"^{name} "):
        add_norm(**{"x": torch.ones(2, 3, 8), "residual": torch.ones(2, 3, 8), name: value})


def test_the_registered_operators_check_their_arguments():
    x, options = torch.ones(2, 8), (1e-5, False, True)
    with pytest.raises(ValueError, match="gate must have shape"):
        torch.ops.fastcrop.norm(x, None, None, None, None, x[:1], *options, False, x.dtype, None, None)
    with pytest.raises(ValueError, match="dy must have shape"):
        torch.ops.fastcrop.norm_backward(
            x, x[:1], None, None, None, None, None, *options, x.dtype, None, None
        )


@pytest.mark.parametrize("name", ["cpu", "reference"])
@pytest.mark.parametrize("form", ["add", "gate", "merge"])
def test_opcheck(name, form):
    x, other, weight = (torch.randn(*shape, requires_grad=True) for shape in [(2, 2, 8), (2, 2, 8), (8,)])
    tensors, sum_dtype = {
        "add": ((x, other, torch.rand(2), weight, None, None), torch.float32),
        "gate": ((x, None, None, None, weight, other), None),
        "merge": ((x, None, None, weight, None, None), None),
    }[form]
    options = 1e-5, False, True, form == "merge", torch.bfloat16, sum_dtype, name
    torch.library.opcheck(torch.ops.fastcrop.norm, (*tensors, *options), atol=1e-2, rtol=1e-2)


def test_the_default_on_a_cpu_is_the_kernel_for_a_large_tensor(monkeypatch):
    calls, run = [], backends.run
    monkeypatch.setattr(backends, "run", lambda *arguments: calls.append(arguments[0]) or run(*arguments))
    for rows in 2, 2**13:
        norm(torch.randn(rows, 64, requires_grad=True)).sum().backward()
    assert (calls, backends.in_use(torch.device("cpu"), torch.float32)) == (["forward", "backward"], "cpu")
