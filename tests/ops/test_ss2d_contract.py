"""`fastcrop.ss2d` as a PyTorch operator."""

from functools import partial

import pytest
import torch

import fastcrop
from fastcrop.testing import ss2d_inputs
from tests.numerics import assert_all_close, in_float64, output_and_gradients


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_opcheck(dtype, backend, device):
    inputs = ss2d_inputs(1, 1, 2, 3, 1, 1, dtype=dtype, device=device)
    arguments = *(tensor.requires_grad_() for tensor in inputs.values()), backend
    assert set(torch.library.opcheck(torch.ops.fastcrop.ss2d.default, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize("shape", [(1, 2, 1, 16, 2, 1), (0, 2, 2, 3, 1, 1)], ids=str)
def test_opcheck_of_backward(shape, backend, device):
    inputs = list(ss2d_inputs(*shape, device=device).values())
    y, *kept = torch.ops.fastcrop.ss2d(*inputs, backend)
    results = torch.library.opcheck(torch.ops.fastcrop.ss2d_backward.default, (y, kept, inputs, backend))
    assert set(results.values()) == {"SUCCESS"}


def test_gradients_repeat_bit_for_bit(backend, device):
    interpreted = backend == "triton" and device == "cpu"
    inputs = ss2d_inputs(*((1, 2, 2, 40, 2, 1) if interpreted else (3, 11, 19, 100, 7, 3)), device=device)
    grad_output, operator = torch.randn_like(inputs["x"]), partial(fastcrop.ss2d, backend=backend)
    first = output_and_gradients(operator, inputs, grad_output)
    for _ in range(100 if device == "cuda" else 2):
        assert_all_close(output_and_gradients(operator, inputs, grad_output), first, tolerance=0)


def test_gradcheck_in_float64():
    inputs = in_float64(ss2d_inputs(1, 2, 2, 2, 1, 2))
    assert torch.autograd.gradcheck(
        fastcrop.ss2d, [t.requires_grad_() for t in inputs.values()], fast_mode=True
    )


def test_a_second_derivative_is_refused_not_wrong():
    inputs = ss2d_inputs(1, 2, 2, 2, 1, 1)
    x = inputs["x"].requires_grad_()
    (dx,) = torch.autograd.grad(fastcrop.ss2d(**inputs).sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="ss2d_backward"):
        (dx * x).sum().backward()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_casts_x_and_nothing_else(dtype, backend, device):
    inputs = ss2d_inputs(1, 2, 2, 4, 1, 1, device=device)
    operator, grad_output = partial(fastcrop.ss2d, backend=backend), torch.randn_like(inputs["x"])
    with torch.autocast(device, dtype):
        actual = output_and_gradients(operator, inputs, grad_output)
    expected = output_and_gradients(operator, {**inputs, "x": inputs["x"].to(dtype)}, grad_output)
    assert_all_close(actual, expected, tolerance=0)
    assert (actual["output"].dtype, actual["x"].dtype) == (expected["output"].dtype, torch.float32)


def test_compiles_whole_and_once_for_any_size(backend, device):
    torch.compiler.reset()
    operator = partial(fastcrop.ss2d, backend=backend)
    compiler = "inductor" if backend == "cpu" or device == "cuda" else "aot_eager"
    compiled = torch.compile(operator, fullgraph=True, dynamic=True, backend=compiler)
    for stance, (height, width) in [("default", (2, 3)), ("fail_on_recompile", (3, 2))]:
        inputs = ss2d_inputs(1, height, width, 8, 5, 1, device=device)
        grad_output = torch.randn_like(inputs["x"])
        with torch.compiler.set_stance(stance):
            actual = output_and_gradients(compiled, inputs, grad_output)
        assert_all_close(actual, output_and_gradients(operator, inputs, grad_output), tolerance=0)


@pytest.mark.gpu
def test_graph_replay_follows_new_inputs():
    inputs = ss2d_inputs(2, 20, 33, 96, 6, 1, dtype=torch.bfloat16, device="cuda")
    step = partial(output_and_gradients, fastcrop.ss2d, inputs, torch.randn_like(inputs["x"]))
    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = step()
    inputs["x"].normal_()
    graph.replay()
    assert_all_close(captured, step(), tolerance=0)


@pytest.mark.parametrize("shape", [(0, 3, 3, 4), (2, 0, 3, 4)], ids=str)
def test_empty_maps(shape, backend, device):
    inputs = ss2d_inputs(*shape, 1, 1, device=device)
    results = output_and_gradients(partial(fastcrop.ss2d, backend=backend), inputs, inputs["x"])
    assert results.pop("output").shape == shape
    assert_all_close(
        results, {name: torch.zeros_like(tensor) for name, tensor in inputs.items()}, tolerance=0
    )


@pytest.mark.parametrize(
    ("name", "spoil", "error"),
    [
        ("x", lambda t: t[0], ValueError),
        ("x", lambda t: t.long(), TypeError),
        ("x", lambda t: t.numpy(), TypeError),
        ("x", lambda t: t.to_sparse(), TypeError),
        ("x_proj_weight", lambda t: t[:, 1:], ValueError),
        ("x_proj_weight", lambda t: t.to("meta"), ValueError),
        ("dt_projs_weight", lambda t: t[:3], ValueError),
        ("dt_projs_weight", lambda t: t[..., :0], ValueError),
        ("dt_projs_bias", lambda t: t.flatten(), ValueError),
        ("dt_projs_bias", lambda t: None, TypeError),
        ("A_logs", lambda t: t[1:], ValueError),
        ("A_logs", lambda t: t.repeat(1, 257), ValueError),
        ("A_logs", lambda t: t.to(torch.complex64), TypeError),
        ("Ds", lambda t: t[1:], ValueError),
    ],
)
def test_a_bad_argument_is_named(name, spoil, error):
    inputs = ss2d_inputs(2, 2, 2, 4, 2, 1)
    with pytest.raises(error, match=f"^{name} must"):
        fastcrop.ss2d(**{**inputs, name: spoil(inputs[name])})


def test_the_registered_operators_check_their_arguments_too():
    x, *parameters = ss2d_inputs(2, 2, 2, 4, 2, 1).values()
    with pytest.raises(ValueError, match=r"^Ds must"):
        torch.ops.fastcrop.ss2d(x, *parameters[:-1], parameters[-1][1:], None)
    y, *kept = torch.ops.fastcrop.ss2d(x, *parameters, None)
    with pytest.raises(ValueError, match=r"^dy must"):
        torch.ops.fastcrop.ss2d_backward(y[:1], kept, [x, *parameters], None)
