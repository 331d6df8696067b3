"""Where and when the GPU backends' kernels run."""

import pytest
import torch

from tests.numerics import TOLERANCE, assert_all_close, output_and_gradients
from tests.ops.calls import every_call_and_fused_layer

pytestmark = [pytest.mark.gpu, every_call_and_fused_layer]


@pytest.fixture(params=["cuda", pytest.param("triton", marks=pytest.mark.triton)], autouse=True)
def _on_each_gpu_backend(request, monkeypatch):
    monkeypatch.setenv("FASTCROP_BACKEND", request.param)


def prepared(call, batch=2, size=9):
    """Inputs, the output's gradient, and the results on the default stream."""
    inputs = call.inputs(batch, size, device="cuda")
    grad_output = torch.randn_like(call(**inputs))
    return inputs, grad_output, output_and_gradients(call, inputs, grad_output)


def test_a_side_stream(call):
    inputs, grad_output, expected = prepared(call)
    late = {name: torch.full_like(tensor, torch.nan) for name, tensor in inputs.items()}
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**9)  # a kernel on any other stream would read NaN
        for name, tensor in inputs.items():
            late[name].copy_(tensor)
        actual = output_and_gradients(call, late, grad_output)
    torch.cuda.synchronize()
    assert_all_close(actual, expected, tolerance=0)


def test_graph_capture(call):
    inputs, grad_output, _ = prepared(call)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = output_and_gradients(call, inputs, grad_output)
    for name, tensor in call.inputs(2, 9, device="cuda", seed=1).items():
        inputs[name].copy_(tensor)
    graph.replay()
    assert_all_close(captured, output_and_gradients(call, inputs, grad_output), TOLERANCE[torch.float32])


def test_inductor(call):
    inputs, grad_output, expected = prepared(call)
    torch.compiler.reset()
    actual = output_and_gradients(torch.compile(call, fullgraph=True), inputs, grad_output)
    assert_all_close(actual, expected, TOLERANCE[torch.float32])


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_another_device_than_the_current(call):
    _, grad_output, expected = prepared(call)
    actual = output_and_gradients(call, call.inputs(2, 9, device="cuda:1"), grad_output)
    assert torch.cuda.current_device() == 0
    assert {tensor.device.index for tensor in actual.values()} == {1}
    assert_all_close(actual, expected, TOLERANCE[torch.float32])


def test_a_batch_past_the_limit_of_a_grids_later_dimensions(call, monkeypatch):
    inputs, grad_output, actual = prepared(call, batch=66_000, size=2)
    monkeypatch.setenv("FASTCROP_BACKEND", "reference")
    assert_all_close(actual, output_and_gradients(call, inputs, grad_output), TOLERANCE[torch.float32])
