import re

import pytest

from fastcrop.cli import main
from fastcrop.ops.ss2d import cpu
from fastcrop.ops.ss2d.projection import after_projecting


@pytest.fixture(autouse=True)
def _as_a_user_runs_it(monkeypatch):
    monkeypatch.setenv("COLUMNS", "300")
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)


def status(text, operator, backend):
    return re.search(rf"^{operator} +{backend} +\w+ +(.*?) *$", text, re.MULTILINE)[1]


def test_each_backend_has_an_error_or_a_reason(capsys):
    assert main(["doctor"]) == 0
    text = capsys.readouterr().out
    for operator in "ss2d", "selective_scan", "biased_attention", "norm", "depthwise_conv", "causal_conv1d":
        assert re.fullmatch(r"ok, error \d\.\de-0[6-8] \(default\)", status(text, operator, "cpu"))
        assert re.fullmatch(r"ok.*|unavailable: .*GPU.*", status(text, operator, "triton"))


@pytest.mark.parametrize("value", [0.0, float("nan")])
def test_a_wrong_backend_fails(value, monkeypatch, capsys):
    monkeypatch.setattr(cpu, "forward", after_projecting(lambda *tensors: tensors[-1].fill_(value)))
    assert main(["doctor"]) == 1
    assert status(capsys.readouterr().out, "ss2d", "cpu").startswith("WRONG")


def test_a_misspelt_backend_is_one_line(monkeypatch, capsys):
    monkeypatch.setenv("FASTCROP_BACKEND", "tritn")
    assert main(["doctor"]) == 1
    assert re.fullmatch(r"fastcrop doctor: FASTCROP_BACKEND .*'tritn'\n", capsys.readouterr().err)
