"""FLOP counting, against the formulas in docs/pytorch.md."""

import subprocess
import sys

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import fastcrop
from fastcrop.testing import scan_inputs
from tests.ops.calls import Attention, Core, Scan, every_call

# At batch 1 and size 1.
EXPECTED = {Core: 4 * (2 * 6) * (4 * 2 + 11 * 3 + 5), Scan: 6 * (7 * 4 + 7), Attention: 2 * 2 * 4 * (8 + 4)}


@every_call
def test_forward_and_backward_on_every_backend(call, backend, device, monkeypatch):
    monkeypatch.setenv("FASTCROP_BACKEND", backend)
    inputs = {name: tensor.requires_grad_() for name, tensor in call.inputs(1, 1, device=device).items()}
    with FlopCounterMode(display=False) as counter:
        out = call(**inputs)
        forward = counter.get_total_flops()
        out.sum().backward()
    assert (forward, counter.get_total_flops()) == (EXPECTED[type(call)], 3 * EXPECTED[type(call)])


def test_the_scan_s_options_count_only_when_given():
    inputs = scan_inputs(2, 6, 5, 4, device="meta")
    with FlopCounterMode(display=False) as counter:
        fastcrop.selective_scan(*(inputs[name] for name in ("u", "delta", "A", "B", "C")))
    assert counter.get_total_flops() == 2 * 6 * 5 * (7 * 4 + 1)


@every_call
@pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::torch.jit.TracerWarning"
)
def test_fvcore_s_handles_read_a_traced_graph(call):
    graph = torch.jit.trace(call, tuple(call.inputs(1, 1).values()), check_trace=False).graph
    (node,) = (node for node in graph.nodes() if node.kind().startswith("fastcrop::"))
    count = fastcrop.flops.FVCORE_HANDLES[node.kind()](list(node.inputs()), list(node.outputs()))
    assert count == EXPECTED[type(call)] // 2


def test_a_first_count_is_right_and_our_import_is_light_and_hooks_no_other(pytestconfig):
    script = f"""
import sys, torch
modules, finders = set(sys.modules), list(sys.meta_path)
import fastcrop
heavy = {{"triton", "torch._dynamo", "torch.onnx", "onnx", "onnxscript"}} & (set(sys.modules) - modules)
assert not heavy, heavy
assert sys.meta_path == finders
from torch.utils.flop_counter import FlopCounterMode
from tests.ops.calls import Core
with torch.inference_mode(), FlopCounterMode(display=False) as counter:
    Core()(**Core().inputs(1, 1))
assert counter.get_total_flops() == {EXPECTED[Core]}
"""
    subprocess.run([sys.executable, "-c", script], cwd=pytestconfig.rootpath, check=True)
