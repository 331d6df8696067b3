"""Choosing a backend, and falling back."""

import sys
import types
import warnings

import pytest
import torch

import fastcrop
from fastcrop.ops.backends import BackendError, Backends
from fastcrop.ops.ss2d import backends as ss2d_backends
from fastcrop.testing import ss2d_inputs

CPU, GPU = torch.device("cpu"), torch.device("cuda")


@pytest.fixture
def toy(monkeypatch, request):
    """Builds an operator whose "cpu" backend is the given function."""

    def build(cpu_forward):
        modules = {}
        for name, forward in {"cpu": cpu_forward, "reference": lambda x: "reference"}.items():
            modules[name] = f"toy_{name}_{request.node.name}"
            if forward:
                monkeypatch.setitem(sys.modules, modules[name], types.SimpleNamespace(forward=forward))
        return Backends("toy", **modules)

    return build


def test_the_backend_follows_the_tensor():
    assert ss2d_backends.candidates(CPU, torch.float32) == ["cpu", "reference"]
    assert ss2d_backends.candidates(GPU, torch.bfloat16) == ["triton", "cuda", "reference"]
    assert ss2d_backends.candidates(torch.device("mps"), torch.float32) == ["cpu", "reference"]
    assert ss2d_backends.candidates(CPU, torch.float64) == ["reference"]


def test_the_argument_overrides_the_environment(monkeypatch):
    monkeypatch.setenv("FASTCROP_BACKEND", "reference")
    assert ss2d_backends.candidates(CPU, torch.float32) == ["reference"]
    assert ss2d_backends.candidates(CPU, torch.float32, "cpu") == ["cpu"]


def test_an_unknown_backend_is_named(monkeypatch):
    inputs = ss2d_inputs(1, 1, 1, 1, 1, 1)
    with pytest.raises(ValueError, match=r"^backend must be one of"):
        fastcrop.ss2d(**inputs, backend="gpu")
    monkeypatch.setenv("FASTCROP_BACKEND", "gpu")
    with pytest.raises(ValueError, match=r"^FASTCROP_BACKEND must be one of"):
        fastcrop.ss2d(**inputs)


@pytest.mark.parametrize(
    ("asked", "dtype", "reason"),
    [
        ("triton", torch.float32, "takes GPU tensors"),
        ("cuda", torch.float32, "takes GPU tensors"),
        ("cpu", torch.float64, "float64"),
    ],
)
def test_a_backend_that_was_asked_for_runs_or_raises(asked, dtype, reason, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(BackendError, match=reason):
        fastcrop.ss2d(**ss2d_inputs(1, 1, 1, 1, 1, 1, dtype=dtype), backend=asked)


def test_a_missing_backend_warns_once_with_the_reason(toy):
    operator = toy(None)
    with pytest.warns(RuntimeWarning, match="No module named") as caught:
        assert [operator.run("forward", None, torch.zeros(n)) for n in (1, 1, 2)] == ["reference"] * 3
    assert len(caught) == 1
    assert operator.in_use(CPU, torch.float32) == "reference"
    with pytest.raises(BackendError, match="did not load"):
        operator.run("forward", "cpu", torch.zeros(1))


def test_a_failure_costs_only_the_width_that_failed_and_is_not_retried(toy):
    widths = []

    def forward(x):
        widths.append(len(x))
        if len(x) > 1:
            raise RuntimeError("out of shared memory")
        return "cpu"

    operator = toy(forward)
    with warnings.catch_warnings(action="ignore"):
        results = [operator.run("forward", None, torch.zeros(n)) for n in (2, 2, 1)]
    assert (results, widths) == (["reference", "reference", "cpu"], [2, 1])


def test_running_out_of_memory_is_not_a_reason_to_fall_back(toy):
    def forward(x):
        raise torch.OutOfMemoryError

    with pytest.raises(torch.OutOfMemoryError):
        toy(forward).run("forward", None, torch.zeros(1))


def test_in_use_names_what_ran_last(toy):
    def forward(x):
        if len(x) > 1:
            raise NotImplementedError("too wide")

    operator, named = toy(forward), []
    with warnings.catch_warnings(action="ignore"):
        for size, asked in (1, None), (2, None), (1, None), (1, "reference"):
            operator.run("forward", asked, torch.zeros(size))
            named.append(operator.in_use(CPU, torch.float32))
    assert named == ["cpu", "reference", "cpu", "cpu"]
