import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fastcrop.ops.convolution import causal_conv1d, causal_conv1d_backward, depthwise_conv2d
from tests.ops.fused_inputs import LAYOUTS, convolution_case

pytestmark = pytest.mark.usefixtures("nan_filled_allocations")

DTYPES = st.sampled_from([torch.float32, torch.bfloat16, torch.float16])
SIZES = st.tuples(st.integers(1, 6), st.integers(1, 5))


@pytest.fixture(params=["reference", "fallback", "cpu", pytest.param("triton", marks=pytest.mark.triton)])
def backend(request, monkeypatch):
    """The fallback is the reference inside the operator, which a call reaches when a kernel fails."""
    if request.param == "fallback":
        monkeypatch.setattr("fastcrop.ops.convolution.functions.takes_plain_form", lambda *_: False)
        return "reference"
    return request.param


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_matches_float64(backend, device, layout):
    @settings(max_examples=4 if backend == "triton" else 15)  # the interpreter is slow
    @given(
        st.integers(1, 2),
        SIZES,
        st.sampled_from([19, 1, 8, 32]),
        DTYPES,
        st.integers(2, 4),
        st.integers(0, 3),
    )
    def check(batch, size, channels, dtype, taps, flags):
        case = convolution_case(
            layout, batch, size, channels, dtype, taps=taps, silu=flags < 2, bias=flags % 2
        )
        case.check(case.run(backend, device))

    check()


@pytest.mark.parametrize("taps", [1, 5])
def test_widths_without_a_kernel(taps):
    case = convolution_case("steps last", 2, (3, 3), 4, taps=taps)
    case.check(case.run(None))


@pytest.mark.parametrize("layout", ["map", "steps last", "channels last"])
def test_threads_share_the_work_and_repeat_their_sums(monkeypatch, layout):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    case = convolution_case(layout, 3, (29, 27), 21)
    case.check(results := case.run("cpu"))
    torch.testing.assert_close(case.run("cpu"), results, rtol=0, atol=0)


@pytest.mark.parametrize("channels_last", [False, True])
def test_a_sequence_keeps_its_layout_and_never_sees_its_future(channels_last):
    x = torch.randn(2, 20, 4).mT if channels_last else torch.randn(2, 4, 20)
    x[0, 1, 10] = torch.nan
    y = causal_conv1d(x, torch.randn(4, 3))
    assert y.stride() == x.stride()
    assert y.isnan().nonzero().tolist() == [[0, 1, step] for step in (10, 11, 12)]


@pytest.mark.parametrize("name", ["cpu", "cuda", "reference"])
def test_backward_without_autograd(name):
    case = convolution_case("steps last", 2, (3, 4), 5, torch.bfloat16)
    inputs = {key: tensor.bfloat16() for key, tensor in case.inputs.items()}
    with torch.inference_mode():
        grads = causal_conv1d_backward(case.dy.bfloat16(), **inputs, silu=True, backend=name)
    assert [grad.dtype for grad in grads] == [torch.bfloat16] * 3
    case.check({"output": case.run(name)["output"], **dict(zip(inputs, grads, strict=True))})


def test_the_input_follows_autocast(backend, device):
    x, weight = torch.randn(1, 2, 2, 4, device=device), torch.randn(4, 1, 3, 3, device=device)
    with torch.autocast(device, torch.float16):
        assert depthwise_conv2d(x, weight, backend=backend).dtype == torch.float16


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("x", lambda: depthwise_conv2d(torch.ones(1, 4, 4), torch.ones(4, 1, 3, 3))),
        ("weight", lambda: depthwise_conv2d(torch.ones(1, 2, 2, 4), torch.ones(4, 1, 5, 5))),
        ("x", lambda: causal_conv1d(torch.ones(1, 2, 2, 4), torch.ones(4, 1, 3, 3))),
        ("weight", lambda: causal_conv1d(torch.ones(1, 4, 2), torch.ones(4, 0))),
        ("bias", lambda: causal_conv1d(torch.ones(1, 4, 2), torch.ones(4, 2), torch.ones(2))),
        ("dy", lambda: causal_conv1d_backward(torch.ones(1, 4, 1), torch.ones(1, 4, 2), torch.ones(4, 2))),
        (
            "weight",
            lambda: torch.ops.fastcrop.depthwise_conv(torch.ones(1, 4, 2), torch.ones(3, 2), None, 0, None),
        ),
    ],
)
def test_a_bad_argument_is_named(name, call):
    with pytest.raises(ValueError, match=f"^{name} must"):
        call()


@pytest.mark.parametrize("layout", ["half of a map", "channels outermost", "channels last"])
def test_opcheck(layout):
    x, weight, bias = (
        tensor.requires_grad_() for tensor in convolution_case(layout, 2, (2, 3), 4).inputs.values()
    )
    x = LAYOUTS[layout](x).detach().requires_grad_()
    torch.library.opcheck(torch.ops.fastcrop.depthwise_conv, (x, weight, bias, True, None))
