"""`causal_conv1d` and `causal_conv1d_cuda`, in every release's arguments."""

from importlib import import_module

import pytest
import torch
import torch.nn.functional as F

from fastcrop.testing import exact_results
from tests.numerics import TOLERANCE, assert_all_close, output_and_gradients

pytestmark = pytest.mark.usefixtures("installed")
SEQUENCES = torch.tensor([[0, 0, 0, 0, 1, 2, 2], [0, 0, 1, 1, 1, -1, -1]], dtype=torch.int32)


def step_by_step(x, weight, bias=None, initial_states=None, seq_idx=None):
    width = weight.shape[1]
    history = x.new_zeros(*x.shape[:2], width - 1) if initial_states is None else initial_states
    steps = []
    for t in range(x.shape[2]):
        if seq_idx is not None and t:
            history = history * (seq_idx[:, t] == seq_idx[:, t - 1])[:, None, None]
        window = torch.cat([history, x[:, :, t, None]], dim=2)
        steps.append(F.silu((window * weight).sum(2) + (0 if bias is None else bias)))
        history = window[:, :, 1:]
    y = torch.stack(steps, dim=2)
    return y if seq_idx is None else y * (seq_idx >= 0)[:, None], history


def tensors(length=7, width=4, **shapes):
    shapes = {"x": (2, 3, length), "weight": (3, width), "bias": (3,)} | shapes
    return {name: torch.randn(shape) for name, shape in shapes.items()}


def assert_matches(actual, inputs, dy, expected=lambda **given: step_by_step(**given)[0]):
    assert_all_close(actual, exact_results(expected, inputs, dy), TOLERANCE[torch.float32])


@pytest.mark.parametrize("rest", [("silu",), (None, "swish"), (None, None, False, None, "silu")])
def test_the_activation_in_each_releases_place(rest):
    convolve, inputs, dy = import_module("causal_conv1d").causal_conv1d_fn, tensors(), torch.randn(2, 3, 7)
    with torch.autocast("cpu"):
        actual = output_and_gradients(lambda **given: convolve(*given.values(), *rest), inputs, dy)
    assert_matches(actual, inputs, dy)
    torch.testing.assert_close(F.silu(convolve(**inputs)), actual["output"])


@pytest.mark.parametrize("length", [1, 7])
@pytest.mark.parametrize("shapes", [{}, {"initial_states": (2, 3, 3)}])
def test_initial_and_final_states(length, shapes):
    convolve = import_module("causal_conv1d").causal_conv1d_fn
    inputs, dy = tensors(length, **shapes), torch.randn(2, 3, length + 3)
    actual = output_and_gradients(
        lambda **given: torch.cat(convolve(**given, return_final_states=True, activation="silu"), 2),
        inputs,
        dy,
    )
    assert_matches(actual, inputs, dy, lambda **given: torch.cat(step_by_step(**given), 2))


@pytest.mark.parametrize("form", range(4))
@pytest.mark.parametrize("width", [2, 4])
def test_the_extension_fills_a_slice(form, width):
    module, inputs, dy = import_module("causal_conv1d_cuda"), tensors(7, width), torch.randn(2, 3, 7)
    out, dx, dweight, dbias = (
        torch.empty(2, 3, 7),
        torch.empty(2, 6, 7)[:, :3],
        torch.zeros(3, width),
        torch.zeros(3),
    )
    forward, backward = [
        ((), (dx,)),
        ((None,), (None, dx)),
        ((None, None, None), (None, None, None, dx, False)),
        ((None, None, out, None), (None, None, None, dx, dweight, dbias, None)),
    ][form]
    result = module.causal_conv1d_fwd(*inputs.values(), *forward, True)
    grads = module.causal_conv1d_bwd(*inputs.values(), dy, *backward, True)
    assert len(grads) == (3 if form < 2 else 4)
    if form < 3:
        out, dweight, dbias = result, *grads[1:3]
    assert_matches({"output": out, "x": dx, "weight": dweight, "bias": dbias}, inputs, dy)


def test_the_extension_on_packed_sequences():
    module, inputs, dy = import_module("causal_conv1d_cuda"), tensors(), torch.randn(2, 3, 7)
    out = module.causal_conv1d_fwd(*inputs.values(), SEQUENCES, True)
    grads = module.causal_conv1d_bwd(*inputs.values(), dy, SEQUENCES, None, True)
    actual = {"output": out, **dict(zip(inputs, grads, strict=True))}
    assert_matches(actual, inputs, dy, lambda **given: step_by_step(**given, seq_idx=SEQUENCES)[0])


def test_initial_states_belong_to_the_first_packed_sequence():
    inputs = tensors(initial_states=(2, 3, 3))
    y = import_module("causal_conv1d").causal_conv1d_fn(**inputs, seq_idx=SEQUENCES, activation="silu")
    torch.testing.assert_close(y, step_by_step(**inputs, seq_idx=SEQUENCES)[0])


def test_cpp_functions_with_states_and_no_bias():
    module = import_module("causal_conv1d.cpp_functions")
    inputs, dy, final = tensors(initial_states=(2, 3, 3)), torch.randn(2, 3, 10), torch.empty(2, 3, 3)
    del inputs["bias"]
    x, weight, initial = inputs.values()
    out = module.causal_conv1d_fwd_function(x, weight, None, None, initial, final, True)
    dx, dweight, dbias, d_initial = module.causal_conv1d_bwd_function(
        x, weight, None, dy[:, :, :7], None, initial, dy[:, :, 7:], None, True, True
    )
    actual = {"output": torch.cat([out, final], 2), "x": dx, "weight": dweight, "initial_states": d_initial}
    assert_matches(actual, inputs, dy, lambda **given: torch.cat(step_by_step(**given), 2))
    assert dbias is None


@pytest.mark.parametrize("kept", [3, 5])
@pytest.mark.parametrize("ring", [False, True])
def test_updates_continue_the_sequence(kept, ring):
    update, (x, weight, bias) = import_module("causal_conv1d").causal_conv1d_update, tensors(9).values()
    state, position, outputs = torch.zeros(2, 3, kept), torch.tensor([0, 2], dtype=torch.int32), []
    for part in x[:, :, 0], x[:, :, 1:3], x[:, :, 3:8], x[:, :, 8]:
        outputs.append(
            torch.atleast_3d(update(part, state, weight, bias, "silu", position if ring else None))
        )
        position += outputs[-1].shape[2]
    torch.testing.assert_close(torch.cat(outputs, 2), step_by_step(x, weight, bias)[0])
    if ring:
        torch.testing.assert_close(state[[0, 1], :, (position - 1) % kept], x[:, :, 8])
    else:
        torch.testing.assert_close(state, x[:, :, -kept:])


def test_an_update_of_chosen_rows():
    (x, weight, bias), state, out = tensors(1).values(), torch.randn(4, 3, 3), torch.empty(2, 3, 1)
    expected, before = step_by_step(x[:1], weight, bias, state[2:3]), state.clone()
    update = import_module("causal_conv1d_cuda").causal_conv1d_update
    update(x, state, weight, bias, out, True, None, torch.tensor([2, -1], dtype=torch.int32))
    torch.testing.assert_close((out[:1], state[2:3]), expected)
    assert torch.equal(state[[0, 1, 3]], before[[0, 1, 3]])
    assert not out[1].any()


def test_errors_name_the_argument():
    package, extension, inputs = (
        import_module("causal_conv1d"),
        import_module("causal_conv1d_cuda"),
        tensors(),
    )
    x, weight, bias = inputs.values()
    with pytest.raises(ValueError, match=r"activation .* got 'relu'"):
        package.causal_conv1d_fn(**inputs, activation="relu")
    with pytest.raises(ValueError, match="seq_idx cannot be combined"):
        package.causal_conv1d_fn(**inputs, seq_idx=SEQUENCES, return_final_states=True)
    with pytest.raises(ValueError, match="conv_state must hold at least 3 steps"):
        package.causal_conv1d_update(x, torch.zeros(2, 3, 2), weight)
    with pytest.raises(TypeError, match="one of 4, 5, 7, 8, got 6"):
        extension.causal_conv1d_fwd(x, weight, bias, None, None, True)
    with pytest.raises(ValueError, match="dx must have shape"):
        extension.causal_conv1d_bwd(x, weight, bias, x, torch.empty(2, 2, 3, 7), True)
