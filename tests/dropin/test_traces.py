"""Projects count FLOPs on a trace, by the names and inputs of the originals' autograd functions."""

from collections import Counter
from importlib import import_module

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import fastcrop
from fastcrop.testing import scan_inputs
from tests.dropin.layers import SS2D
from tests.numerics import TOLERANCE, assert_all_close, output_and_gradients

pytestmark = [
    pytest.mark.usefixtures("installed"),
    pytest.mark.filterwarnings(
        "ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::torch.jit.TracerWarning"
    ),
]


def nodes(function, *inputs):
    """As fvcore sees them: each kind of node, with the shapes of the tensors that it takes."""
    graph, _ = torch.jit._get_trace_graph(function, inputs)
    return Counter(
        (
            node.pyname() if node.kind() == "prim::PythonOp" else node.kind(),
            *(tuple(value.type().sizes()) for value in node.inputs() if value.isCompleteTensor()),
        )
        for node in graph.nodes()
        if node.kind() == "prim::PythonOp" or not node.kind().startswith("prim::")
    )


def test_each_function_is_one_node_with_the_originals_inputs():
    u, delta, B, C, A, D, bias = scan_inputs(2, 6, 5, 3).values()
    scan, ungated = (
        import_module("mamba_ssm").selective_scan_fn,
        import_module("selective_scan").selective_scan_fn,
    )
    convolve = import_module("causal_conv1d").causal_conv1d_fn
    norm = import_module("mamba_ssm.ops.triton.layernorm").layer_norm_fn
    for name, function, inputs in [
        (
            "SelectiveScanFn",
            lambda *given: scan(*given[:5], delta_bias=given[6], D=given[5]),
            (u, delta, A, B, C, D, bias),
        ),
        ("SelectiveScanFn", ungated, (u, delta, A, B, C)),
        ("CausalConv1dFn", convolve, (u, A, D)),
        ("LayerNormFn", norm, (u, torch.ones(5), torch.zeros(5))),
    ]:
        assert nodes(function, *inputs) == {(name, *(tuple(tensor.shape) for tensor in inputs)): 1}


def test_the_extensions_add_no_node_to_a_callers_function():
    class Inner(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, A, B):
            u = import_module("causal_conv1d_cuda").causal_conv1d_fwd(x, A, None, True)
            return import_module("selective_scan_cuda").fwd(
                u, u @ torch.eye(5), A, B, B, None, x, None, True
            )[2]

    u, _, B, _, A, *_ = scan_inputs(2, 6, 5, 3).values()
    assert [kind for kind, *_ in nodes(lambda *given: Inner.apply(*given), u, A, B)] == ["Inner"]


def test_the_block_is_a_product_and_one_node_even_with_a_counters_hooks():
    layer = fastcrop.nn.Mamba(8)
    for part in layer.children():
        part.register_forward_pre_hook(lambda _, inputs: inputs)
    kinds = Counter(kind for kind, *_ in nodes(layer, torch.randn(2, 5, 8)).elements())
    assert (kinds["aten::matmul"], kinds["MambaInnerFn"], kinds["aten::linear"]) == (1, 1, 0)


def test_a_patched_layer_has_the_originals_trace():
    layer, x = SS2D().eval(), torch.randn(1, 3, 4, 6)
    expected = nodes(layer, x)
    assert fastcrop.patch(layer).fused
    assert nodes(layer, x) == expected
    assert "SelectiveScanCuda" in {kind for kind, *_ in expected}


@pytest.mark.parametrize("make", [lambda: fastcrop.nn.Mamba(6), SS2D], ids=["Mamba", "SS2D"])
def test_our_handles_count_those_nodes_as_pytorch_counts_the_operators(make):
    layer = make().eval()
    x = torch.randn((2, 3, 4, 6) if isinstance(layer, SS2D) else (2, 5, 6))
    with FlopCounterMode(display=False) as counter:
        layer(x)
    counts = {str(operator): count for operator, count in counter.get_flop_counts()["Global"].items()}
    in_proj = 2 * 2 * 5 * 6 * 24
    expected = (
        counts["fastcrop.selective_scan"] if isinstance(layer, SS2D) else sum(counts.values()) - in_proj
    )
    graph, _ = torch.jit._get_trace_graph(layer, x)
    (node,) = (node for node in graph.nodes() if node.kind() == "prim::PythonOp")
    handle = fastcrop.flops.FVCORE_HANDLES[f"prim::PythonOp.{node.pyname()}"]
    assert handle(list(node.inputs()), list(node.outputs())) == expected // 2


def test_a_trace_has_the_right_gradients():
    def function(u, delta, B, C, A):
        y, state = import_module("mamba_ssm").selective_scan_fn(
            u, delta, A.detach(), B, C, None, None, None, True, True
        )
        return y + state + A.sum()

    inputs, dy = dict(list(scan_inputs(2, 6, 5, 1).items())[:5]), torch.randn(2, 6, 5)
    traced = torch.jit.trace(function, tuple(map(torch.zeros_like, inputs.values())), check_trace=False)
    actual = output_and_gradients(lambda **given: traced(*given.values()), inputs, dy)
    assert_all_close(actual, output_and_gradients(function, inputs, dy), TOLERANCE[torch.float32])
