"""The extension modules, called positionally as model files call them."""

from importlib import import_module

import pytest
import torch
import torch.nn.functional as F

from fastcrop.reference.selective_scan import selective_scan as reference
from fastcrop.testing import exact_results, scan_inputs
from tests.numerics import TOLERANCE, assert_all_close, output_and_gradients

pytestmark = pytest.mark.usefixtures("installed")
NAMES = "u", "delta", "A", "B", "C", "D", "delta_bias"
MODULES = "selective_scan_cuda", "selective_scan_cuda_core", "selective_scan_cuda_oflex"


def call(name, inputs, dy, hand_back=lambda x: x):
    module, (*tensors, bias) = import_module(name), map(inputs.get, NAMES)
    if name == "selective_scan_cuda":
        out, x = module.fwd(*tensors, None, bias, True)
        grads = module.bwd(*tensors, None, bias, dy.to(out), hand_back(x), None, None, True, False)
    else:
        out, x = module.fwd(*tensors, bias, True, 1, *[True] * name.endswith("oflex"))
        grads = module.bwd(*tensors, bias, dy.to(out), hand_back(x), True, 1)
    present = {name: grad for name, grad in zip(NAMES, grads, strict=True) if grad is not None}
    return {"output": out, "state": x[:, :, -1, 1::2], **present}


def expect(inputs, dy, function=reference):
    exact = {name: t.to(torch.promote_types(t.dtype, torch.float64)) for name, t in inputs.items()}
    results = output_and_gradients(lambda **given: function(**given, delta_softplus=True)[0], exact, dy)
    return results | {"state": function(**exact, delta_softplus=True)[1]}


@pytest.mark.parametrize("name", MODULES)
@pytest.mark.parametrize(
    ("length", "dtype"), [(5, torch.float32), (128, torch.float16), (131, torch.float32)]
)
def test_fwd_and_bwd(name, length, dtype):
    inputs, dy = scan_inputs(2, 6, length, 3, 2, dtype=dtype), torch.randn(2, 6, length)
    actual = call(name, {key: tensor.clone().requires_grad_() for key, tensor in inputs.items()}, dy)
    assert_all_close(actual, expect(inputs, dy), TOLERANCE[dtype])
    assert actual["output"].dtype == (torch.float32 if name.endswith("oflex") else dtype)
    assert all(actual[key].dtype == inputs[key].dtype for key in NAMES)
    assert not any(tensor.requires_grad for tensor in actual.values())


@pytest.mark.parametrize("name", MODULES)
@pytest.mark.parametrize("hand_back", [torch.Tensor.contiguous, lambda x: None], ids=["copied", "dropped"])
def test_without_the_optional_arguments(name, hand_back):
    inputs, dy = scan_inputs(2, 4, 150, 2), torch.randn(2, 4, 150)
    del inputs["D"], inputs["delta_bias"]
    assert_all_close(call(name, inputs, dy, hand_back), expect(inputs, dy), TOLERANCE[torch.float32])


@pytest.mark.parametrize("preallocated", [False, True])
def test_the_gate(preallocated):
    module = import_module("selective_scan_cuda")
    inputs, dy = scan_inputs(2, 4, 70, 3, gated=True), torch.randn(2, 4, 70)
    arguments = [inputs[name] for name in (*NAMES[:6], "z", "delta_bias")]
    out, x, out_z = module.fwd(*arguments, True)
    dz = torch.empty(2, 8, 70)[:, 4:] if preallocated else None
    *grads, recomputed = module.bwd(*arguments, dy, x, out, dz, True, True)
    actual = dict(zip((*NAMES, "z"), grads, strict=True)) | {"output": out_z, "state": x[:, :, -1, 1::2]}
    assert_all_close(actual, expect(inputs, dy), TOLERANCE[torch.float32])
    torch.testing.assert_close(out * F.silu(inputs["z"]), out_z)
    assert torch.equal(recomputed, out_z)
    assert (actual["z"] is dz) == preallocated


def test_a_delta_with_fewer_channels():
    inputs, dy = scan_inputs(2, 6, 70, 1), torch.randn(2, 6, 70)
    inputs |= {"delta": inputs["delta"][:, :2], "delta_bias": inputs["delta_bias"][:2]}
    serves = [0, 0, 0, 1, 1, 1]

    def spelt_out(delta, delta_bias, **rest):
        return reference(delta=delta[:, serves], delta_bias=delta_bias[serves], **rest)

    actual = call("selective_scan_cuda_oflex", inputs, dy)
    assert_all_close(actual, expect(inputs, dy, spelt_out), TOLERANCE[torch.float32])


@pytest.mark.parametrize("form", ["constant", "complex"])
def test_mamba_ssms_rare_forms(form):
    inputs, dy = scan_inputs(2, 4, 7, 3), torch.randn(2, 4, 7)
    if form == "constant":
        inputs["B"] = torch.randn(4, 3)
    else:
        inputs |= {"A": inputs["A"] * (1 + 1j), "B": torch.randn(2, 1, 3, 14), "C": torch.randn(2, 1, 3, 14)}
    actual, expected = (
        {name: torch.view_as_real(t) if t.is_complex() else t for name, t in results.items()}
        for results in (call("selective_scan_cuda", inputs, dy), expect(inputs, dy))
    )
    assert_all_close(actual, expected, TOLERANCE[torch.float32])


@pytest.mark.parametrize("states", [1, 3])
def test_the_scan_that_returns_its_states(states):
    module, inputs = import_module("selective_scan_cuda_oflex_rh"), scan_inputs(2, 6, 70, states, 2)
    del inputs["C"]

    def every_state(B, D, **rest):
        picks = (one_hot[:, None].expand_as(B) for one_hot in torch.eye(states, dtype=B.dtype))
        return (
            torch.stack([reference(B=B, C=C, **rest, delta_softplus=True)[0] for C in picks], dim=2)
            + 0 * D.sum()
        )

    names, dy = [name for name in NAMES if name != "C"], torch.randn(2, 6, states, 70)
    out, x = module.fwd(*map(inputs.get, names), True, 1, True)
    grads = module.bwd(*map(inputs.get, names), dy, x, True, 1)
    actual = {"output": out, **dict(zip(names, grads, strict=True))}
    assert_all_close(actual, exact_results(every_state, inputs, dy), TOLERANCE[torch.float32])
    torch.testing.assert_close(x[:, :, -1, 1::2], out[..., -1])


def test_another_calls_x_is_refused():
    with pytest.raises(ValueError, match="x, the second result of fwd, must have shape"):
        call(MODULES[1], scan_inputs(1, 2, 70, 1), torch.ones(1, 2, 70), lambda x: x[:, :, :1])


@pytest.mark.gpu
@pytest.mark.parametrize("name", MODULES)
def test_the_backend_follows_the_tensor(name):
    dy = torch.randn(2, 6, 70)
    for device in "cpu", "cuda", "cpu":
        actual = call(name, scan_inputs(2, 6, 70, 4, device=device), dy)
        assert {tensor.device.type for tensor in actual.values()} == {device}
        assert_all_close(actual, expect(scan_inputs(2, 6, 70, 4), dy), TOLERANCE[torch.float32])


@pytest.mark.parametrize("name", MODULES)
def test_no_device_or_backend_is_remembered(name, monkeypatch):
    inputs, dy = scan_inputs(1, 2, 70, 4), torch.randn(1, 2, 70)
    assert call(name, inputs, dy)["u"].is_cpu
    assert call(name, {key: tensor.to("meta") for key, tensor in inputs.items()}, dy)["u"].is_meta
    monkeypatch.setenv("FASTCROP_BACKEND", "cuda")
    with pytest.raises(RuntimeError, match="takes GPU tensors"):
        call(name, inputs, dy)


def test_a_callers_autograd_function_compiles():
    module = import_module("selective_scan_cuda_oflex")

    class Scan(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *tensors):
            out, x = module.fwd(*tensors, True, 1, True)
            ctx.save_for_backward(x, *tensors)
            return out

        @staticmethod
        def backward(ctx, dout):
            x, *tensors = ctx.saved_tensors
            return tuple(module.bwd(*tensors, dout, x, True, 1))

    compiled = torch.compile(lambda *tensors: Scan.apply(*tensors), fullgraph=True, backend="aot_eager")
    inputs, dy = scan_inputs(2, 4, 70, 3), torch.randn(2, 4, 70)
    actual = output_and_gradients(lambda **given: compiled(*map(given.get, NAMES)), inputs, dy)
    expected = expect(inputs, dy)
    del expected["state"]
    assert_all_close(actual, expected, TOLERANCE[torch.float32])
