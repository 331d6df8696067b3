"""Devices with no kernels of ours, such as MPS and XPU. PyTorch's lazy device stands in for them."""

import importlib

import pytest
import torch
import torch._lazy.ts_backend

import fastcrop
from fastcrop.testing import TOLERANCE, output_and_gradients
from tests.numerics import assert_all_close
from tests.ops.calls import Core, Scan

LAZY = torch.device("lazy")


@pytest.fixture(scope="module", autouse=True)
def _lazy_device():
    torch._lazy.ts_backend.init()


def on_device(inputs):
    return {name: tensor.to(LAZY) for name, tensor in inputs.items()}


def check(call):
    inputs = call.inputs(2, 3)
    d_out = torch.randn_like(call(**inputs))
    actual = output_and_gradients(call, on_device(inputs), d_out)
    assert {tensor.device.type for tensor in actual.values()} == {"lazy"}
    actual = {name: tensor.cpu() for name, tensor in actual.items()}
    assert_all_close(actual, output_and_gradients(call, inputs, d_out), TOLERANCE[torch.float32])


@pytest.mark.parametrize(
    ("call", "name"), [(Core(), "ss2d"), (Scan(), "selective_scan")], ids=["ss2d", "scan"]
)
def test_the_scans_run_in_cpp_with_one_notice(call, name, monkeypatch):
    backends = importlib.import_module(f"fastcrop.ops.{name}").backends
    monkeypatch.setattr(backends, "_warned", set())
    monkeypatch.setitem(backends.modules, "reference", "the loop must not run")
    with pytest.warns(RuntimeWarning, match=f"fastcrop.{name} has no lazy kernels") as caught:
        check(call)
    assert len(caught) == 1
    assert backends.in_use(LAZY, torch.float32) == "cpu"


def test_mixed_devices_are_still_refused():
    inputs = Core().inputs(1, 2)
    with pytest.raises(ValueError, match=r"^Ds must be on lazy"):
        fastcrop.ss2d(**on_device(inputs) | {"Ds": inputs["Ds"]})
