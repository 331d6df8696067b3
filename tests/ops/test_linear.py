import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from fastcrop.ops import linear as module
from fastcrop.testing import TOLERANCE, in_float64, output_and_gradients
from tests.numerics import assert_all_close


@pytest.fixture(autouse=True)
def _as_on_amd(monkeypatch):
    monkeypatch.setattr(module, "_MKL_IS_NARROW", True)


@settings(max_examples=15)
@given(rows=st.integers(480, 700), inputs=st.integers(23, 70), outputs=st.integers(1, 70), odd=st.booleans())
def test_it_is_a_linear_layer(rows, inputs, outputs, odd):
    x = torch.randn(inputs, rows, 3).permute(2, 1, 0) if odd else torch.randn(3, rows, inputs)
    tensors = {"x": x, "weight": torch.randn(outputs, inputs)} | (
        {"bias": torch.randn(outputs)} if odd else {}
    )
    dy = torch.randn(3, rows, outputs)
    assert module._suits_onednn(x)
    assert module.linear(**tensors).is_contiguous()
    expected = output_and_gradients(lambda x, **rest: F.linear(x, **rest), in_float64(tensors), dy.double())
    assert_all_close(output_and_gradients(module.linear, tensors, dy), expected, TOLERANCE[torch.float32])


def test_a_compiler_sees_a_linear_layer():
    graphs = []
    compiled = torch.compile(module.linear, fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
    compiled(torch.randn(1024, 64), torch.randn(8, 64))
    assert [node.target for node in graphs[0].graph.nodes if node.op == "call_function"] == [F.linear]
