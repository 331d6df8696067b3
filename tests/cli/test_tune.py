"""`fastcrop tune` over the stand-in driver, where a launch takes a microsecond for each instruction."""

import io
import re
from contextlib import redirect_stdout
from functools import partial
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl

from fastcrop.bench.tuning import workloads
from fastcrop.bench.tuning.workloads import Workload
from fastcrop.cli import main, tune
from fastcrop.ops import preferences, ss2d
from fastcrop.triton_kernels.choice import tunable

pytestmark = pytest.mark.triton

CPU = torch.device("cpu")
SCRIPT = """
import sys, torch, fastcrop
assert sys.argv[1:] == ["--only", "mine"]
u, B = torch.randn(1, 8, 24, requires_grad=True), torch.randn(1, 24, 2).mT
for _ in range(3):
    fastcrop.selective_scan(u, u.exp(), -torch.ones(8, 2), B, B, backend="cpu").sum().backward()
fastcrop.biased_attention(*torch.randn(3, 1, 1, 4, 16), backend="cpu")
raise KeyboardInterrupt
"""


def _seconds(work, **_):
    launches = triton.runtime.driver.active.launches
    before = len(launches)
    work()
    return sum(launch.counts["instructions"] for launch in launches[before:]) / 1e6


def _tune(*arguments, **replacements):
    with (
        mock.patch.multiple(tune, _gpu=lambda: CPU, replay_seconds=_seconds, **replacements),
        redirect_stdout(io.StringIO()) as output,
    ):
        return main(["tune", *arguments]), output.getvalue()


@triton.jit(do_not_specialize=["trips"])
def _count(out_ptr, trips, answer, SIZE: tl.constexpr):
    total = tl.zeros((SIZE,), tl.float32)
    for _ in range(trips):
        total = total * 0.5 + 1
    tl.store(out_ptr + tl.arange(0, SIZE), tl.where(total > 0, answer, 0.0))


@tunable
def _method(name):
    return ["default", *name.split()]


_LAUNCHES = {  # trips for a small and a large workload, the answer, and the size
    "default": ((20, 20), 1.0, 32),
    "slow": ((40, 40), 1.0, 32),
    "fast": ((10, 10), 1.0, 32),
    "fastest": ((5, 5), 1.0, 32),
    "uneven": ((1, 25), 1.0, 32),
    "wrong": ((1, 1), 1.1, 32),
    "broken": ((1, 1), 1.0, 33),
}


def _work(candidates, large):
    (trips, answer, size), out = _LAUNCHES[_method(candidates)], torch.empty(32)
    _count[(1,)](out, trips[large], answer, size)
    return {"output": out}


def _tune_among(candidates):
    planted = [
        Workload("norm", label, torch.float32, lambda _, large=large: partial(_work, candidates, large))
        for large, label in enumerate(["small", "large"])
    ]
    return *_tune("--dtype", "fp32", published=lambda _: planted), _method(candidates)


@pytest.fixture
def call(simulator, tmp_path):
    return lambda *args, **options: simulator.call(*args, FASTCROP_CACHE=str(tmp_path), **options).result


def test_the_fastest_right_candidate_is_kept_for_this_gpu(call):
    candidates = "slow fastest fast uneven wrong broken"
    assert call(_method, candidates) == "default"
    status, text, chosen = call(_tune_among, candidates)
    assert (status, chosen) == (0, "fastest")
    assert re.search(r"\| 'fastest' +\| [1-4]\.\d\dx", text)
    assert re.search(r"Rejected .*'wrong' at norm small and 1 more\. .*differ .* by 1\.0e-01", text)
    assert re.search(r"Rejected .*'broken' .*CompilationError", text)
    assert call(_method, candidates) == "fastest"
    assert call(_method, candidates, sm=86) == "default"


def test_a_candidate_that_slows_one_shape_does_not_win(call):
    _, text, chosen = call(_tune_among, "uneven slow")
    assert chosen == "default"
    assert "No candidate beat the defaults." in text


def _tune_again_when_the_winner_has_slowed():
    first = _tune_among("fast")[-1]
    with mock.patch.dict(_LAUNCHES, fast=_LAUNCHES["slow"]):
        return first, _tune_among("fast")[-1]


def test_tuning_again_can_bring_the_default_back(call):
    assert call(_tune_again_when_the_winner_has_slowed) == ("fast", "default")


def _tune_a_published_shape():
    with mock.patch.dict(workloads.PUBLISHED_SHAPES, selective_scan=[(1, 8, 24, 2, 1)]):
        return _tune("--only", "selective_scan", "--dtype", "fp32")


def test_the_real_launchers_candidates_are_tried(simulator, tmp_path):
    run = simulator.call(_tune_a_published_shape, FASTCROP_CACHE=str(tmp_path))
    status, text = run.result
    assert status == 0
    assert re.search(r"\| selective_scan \| 1x8x24x2x1 \| float32 \| [\d.]+ +\| [\d.]+ ", text)
    assert len({launch.hash for launch in run.launches}) > len(set(run.kernels))
    assert re.findall(r"Rejected (.*?) at", text) == ["CUDA C++"]


def test_a_scripts_calls_are_recorded_once_each_and_can_be_made_again(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    scan, attention = tune._recorded([str(tmp_path / "train.py"), "--only", "mine"])
    assert [str(scan), str(attention)] == ["selective_scan 1x8x24", "biased_attention 1x1x4x16, forward"]
    results = scan.prepare(CPU)()
    assert list(results) == ["output", "u", "delta"]
    assert all(tensor.shape == (1, 8, 24) and tensor.isfinite().all() for tensor in results.values())
    assert list(attention.prepare(CPU)()) == ["output"]


@pytest.fixture
def pretend_gpu(monkeypatch, tmp_path):
    def pretend(*capability):
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: f"a GPU of {capability}")
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
        preferences.prefers_cuda.cache_clear()
        return ss2d.backends.candidates(torch.device("cuda"), torch.float16)

    monkeypatch.setenv("FASTCROP_CACHE", str(tmp_path))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    yield pretend
    preferences.prefers_cuda.cache_clear()


def test_the_order_of_backends_follows_the_gpu_and_then_the_tuning(pretend_gpu):
    assert pretend_gpu(8, 6) == ["triton", "cuda", "reference"]
    preferences.keep_preference("ss2d", torch.float16, cuda_is_faster=True)
    assert pretend_gpu(8, 6) == ["cuda", "triton", "reference"]
    assert pretend_gpu(7, 5) == ["cuda", "triton", "reference"]
    preferences.keep_preference("ss2d", torch.float16, cuda_is_faster=False)
    assert pretend_gpu(7, 5) == ["triton", "cuda", "reference"]


def test_without_a_gpu_it_says_so(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert main(["tune"]) == 1
    assert "torch sees no GPU" in capsys.readouterr().err
