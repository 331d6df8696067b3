"""transformers' Mamba, in the two shapes that its module has had. test_projects.py has the real one."""

import sys
from importlib import import_module

import pytest
import torch

import fastcrop
from fastcrop.dropin.imports import transformers_mamba
from fastcrop.testing import scan_inputs
from tests.dropin.helpers import write

FUNCTIONS = """
def mamba_selective_scan(*args, **kwargs): return "a Python loop"

def run(*tensors):
    return mamba_selective_scan(*tensors, delta_softplus=True, use_mambapy=False)
"""
METHODS = """
import torch

class MambaMixer(torch.nn.Module):
    def __init__(self, activation):
        super().__init__()
        global selective_scan_fn
        selective_scan_fn, self.activation, self.dt_proj = None, activation, torch.nn.Linear(1, 1)

    def cuda_kernels_forward(self, *tensors):
        return "a short cut" if self.training else selective_scan_fn(*tensors, delta_softplus=True)

    def slow_forward(self, *tensors): return "a Python loop"

def run(*tensors):
    assert MambaMixer("gelu").slow_forward(*tensors) == "a Python loop"
    mixer = MambaMixer("silu")
    y = mixer.slow_forward(*tensors)
    assert mixer.training
    return y
"""


@pytest.mark.parametrize("source", [FUNCTIONS, METHODS], ids=["functions", "methods"])
@pytest.mark.parametrize("imported_first", [False, True])
def test_its_loop_gives_way_to_our_scan(source, imported_first, project, monkeypatch):
    monkeypatch.setattr(transformers_mamba, "MODULE", "fork")
    write(project, {"fork.py": source})
    if imported_first:
        import_module("fork")
    fastcrop.dropin.install()
    import_module("fork")
    u, delta, B, C, A, *_ = scan_inputs(1, 2, 5, 3).values()
    expected = fastcrop.selective_scan(u, delta, A, B, C, delta_softplus=True)
    assert torch.equal(sys.modules["fork"].run(u, delta, A, B, C), expected)
