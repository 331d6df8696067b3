"""ONNX graphs in ONNX Runtime, on other inputs than the traced ones."""

import io
from functools import partial

import pytest
import torch
from torch import nn

import fastcrop
from fastcrop.testing import attention_inputs, scan_inputs
from tests.numerics import TOLERANCE, relative_error
from tests.ops.calls import Core, dynamic_shapes, every_call, every_call_and_fused_layer

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")
pytest.importorskip("onnxscript")


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.eval()

    def forward(self, *inputs):
        return self.function(*inputs)


def export(module, inputs, **options):
    graph = torch.onnx.export(module, tuple(inputs), verbose=False, **options).model_proto
    onnx.checker.check_model(graph, full_check=True)
    return graph


def run(graph, inputs):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(graph.SerializeToString(), options, ["CPUExecutionProvider"])
    feed = {slot.name: tensor.numpy() for slot, tensor in zip(session.get_inputs(), inputs, strict=True)}
    return [torch.from_numpy(array) for array in session.run(None, feed)]


def assert_matches(actual, expected):
    assert [(t.shape, t.dtype) for t in actual] == [(t.shape, t.dtype) for t in expected]
    for got, want in zip(actual, expected, strict=True):
        assert torch.equal(got.isnan(), want.isnan())
        assert relative_error(got.nan_to_num(), want.nan_to_num()) <= TOLERANCE[want.dtype]


@every_call_and_fused_layer
def test_one_graph_serves_every_size(call):
    traced = call.inputs(2, 3)
    graph = export(call, traced.values(), dynamic_shapes=dynamic_shapes(call, traced))
    for sizes in (3, 9), (1, 1), (0, 2):
        inputs = call.inputs(*sizes, seed=1)
        assert_matches(run(graph, inputs.values()), [call(**inputs)])


def test_layers_at_a_fixed_size_make_a_graph_that_does_not_grow_with_it():
    model = nn.Sequential(
        fastcrop.nn.SS2D(8, 4, forward_type="v0"), fastcrop.nn.SS2D(8, 1, forward_type="v05_noz")
    )
    small, large = (export(model.eval(), [torch.randn(1, size, size + 2, 8)]) for size in (3, 40))
    assert len(large.graph.node) == len(small.graph.node)
    assert large.ByteSize() < 1.1 * small.ByteSize()
    image = torch.randn(1, 40, 42, 8)
    assert_matches(run(large, [image]), [model(image)])


def test_the_scan_s_other_arguments():
    def scans(u, delta, B, C, A):
        return (
            fastcrop.selective_scan(u, delta.abs(), A, B[:, 0], A),
            fastcrop.selective_scan(u, delta * 0 - 17, A, B, C[:, 0], delta_softplus=True),
            fastcrop.selective_scan(u, delta + 100, A, B, C, delta_softplus=True),
            fastcrop.selective_scan(u.half(), delta, A, B, C, delta_softplus=True),
            fastcrop.selective_scan((1e4 * u).half(), delta + 9, A, B, C, fp32_output=True),
        )

    traced, other = (list(scan_inputs(2, 6, 5, 3, 2, seed=seed).values())[:5] for seed in (0, 1))
    assert_matches(run(export(Function(scans), traced), other), scans(*other))


def test_attention_s_special_priors():
    def attend(q, k, v, prior):
        masks = prior.log().clamp(min=-1e9)[:, None, None].expand(-1, -1, 3, -1)
        attend = partial(fastcrop.biased_attention, q, k, v)
        return attend(prior), attend(log_prior=masks, scale=0.3), attend()

    inputs = attention_inputs(4, 2, 3, 20, 8, 4)
    graph = export(Function(attend), inputs.values())
    inputs["prior"][0, ::2] = inputs["prior"][1] = 0
    inputs["prior"][2, 5] = -1
    assert_matches(run(graph, inputs.values()), attend(**inputs))


def test_a_float16_core_sums_in_float32():
    inputs = Core().inputs(1, 3, dtype=torch.float16)
    (actual,), expected = run(export(Core().eval(), inputs.values()), inputs.values()), Core()(**inputs)
    assert actual.dtype == torch.float32
    assert relative_error(actual, expected) <= TOLERANCE[torch.float16]


def test_attention_dropout_is_refused():
    q, k, v, _ = attention_inputs(1, 1, 2, 2).values()
    with pytest.raises(torch.onnx.OnnxExporterError, match=r"call model\.eval\(\)"):
        export(Function(partial(fastcrop.biased_attention, dropout_p=0.1)), (q, k, v))


@every_call
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
def test_the_legacy_exporter_is_refused(call):
    inputs = tuple(tensor.requires_grad_() for tensor in call.inputs(1, 2).values())
    with pytest.raises(RuntimeError, match="dynamo=True"):
        torch.onnx.export(call, inputs, io.BytesIO(), dynamo=False)
