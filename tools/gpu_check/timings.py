"""Items that time `fastcrop bench`'s rows one by one, so that a crash costs only its own."""

import os
import subprocess
import sys
from contextlib import suppress
from dataclasses import asdict, replace
from functools import cache
from itertools import zip_longest
from pathlib import Path
from typing import Any

import pytest

from fastcrop.bench import load_suite
from fastcrop.bench.harness import machine, report
from fastcrop.bench.harness.case import Case, run_case
from fastcrop.bench.tuning.workloads import PUBLISHED_SHAPES
from tools.gpu_check.needs import real_peers
from tools.gpu_check.settings import DEVICE, REHEARSING, SETTINGS, Recorder

Row = tuple[Any, ...]

_SUITES = ("ss2d", "scan", "attention", "mamba", "backbone")
_OPERATORS = {"ss2d": "ss2d", "scan": "selective_scan", "attention": "biased_attention"}  # by suite
_FIRST_STEP = """
import sys, time, torch
from fastcrop.training import create_model
device, size = sys.argv[1], int(sys.argv[2])
model, images = create_model("vmamba_tiny_s1l8").to(device), torch.randn(2, 3, size, size, device=device)
start = time.perf_counter()
with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
    loss = model(images).float().sum()
loss.backward()
loss.item()
print(time.perf_counter() - start)
"""


def _is_tuned(suite: str, row: Row) -> bool:
    return any(row[: len(shape)] == shape for shape in PUBLISHED_SHAPES.get(_OPERATORS.get(suite, ""), []))


def _urgency(suite: str, row: Row) -> str:
    if suite == "backbone" and row[-1]:
        return "compiled"
    quick = load_suite(suite).rows(replace(SETTINGS, quick=True))
    return "headline" if row in quick or _is_tuned(suite, row) else "other"


def _each(*urgencies: str) -> pytest.MarkDecorator:
    """The suites take turns, so that a stage that is cut short still has figures for each."""
    suites = (
        [(suite, row) for row in load_suite(suite).rows(SETTINGS) if _urgency(suite, row) in urgencies]
        for suite in _SUITES
    )
    rows = [entry for turn in zip_longest(*suites) for entry in turn if entry]
    names = [f"{suite}-{'x'.join(map(str, row))}" for suite, row in rows]
    return pytest.mark.parametrize(("suite", "row"), rows, ids=names)


def _case(suite: str, row: Row) -> Case:
    case = load_suite(suite).case(row, SETTINGS)
    return replace(case, peers=real_peers(suite, case.peers))


@cache
def _limits() -> machine.Limits:
    return machine.measure_limits(DEVICE, SETTINGS.dtype)


@cache
def _machine() -> str:
    return machine.summary(machine.describe(DEVICE))


def _time(suite: str, row: Row, record_property: Recorder) -> None:
    result = run_case(_case(suite, row), SETTINGS, _limits())
    assert result.ours, result.notes
    speed_ups = {name: report.speed_up(result.ours, peer) for name, peer in result.peers.items()}
    figures = {"suite": suite, "tuned": _is_tuned(suite, row), "speed_ups": speed_ups}
    record_property("timing", figures | asdict(result) | {"limits": asdict(_limits())})
    limits = report.limits_line(_limits(), str(SETTINGS.dtype).removeprefix("torch."))
    record_property("remark", f"{_machine()}\n{limits}")
    assert result.backend == ("cpu" if REHEARSING else "triton")
    assert [note for note in result.notes if "differs" in note or note.startswith("fastcrop")] == []


@_each("headline")
def test_warm_up(suite: str, row: Row) -> None:
    """Compiles a row's kernels, and the peers', while there are cores to share that."""
    case = _case(suite, (1, *row[1:]) if suite == "backbone" else row)  # whose batch would fill the memory
    for peer in case.peers.values():
        with suppress(Exception):  # timing the row reports it
            peer.work()
    assert case.ours.work().isfinite().all()


@_each("headline")
def test_headline(suite: str, row: Row, record_property: Recorder) -> None:
    _time(suite, row, record_property)


@_each("other")
def test_other(suite: str, row: Row, record_property: Recorder) -> None:
    _time(suite, row, record_property)


@pytest.mark.patience(120)
def test_first_backbone_step(tmp_path: Path, record_property: Recorder) -> None:
    command = [sys.executable, "-c", _FIRST_STEP, DEVICE.type, "32" if REHEARSING else "224"]
    caches = dict.fromkeys(["TRITON_CACHE_DIR", "FASTCROP_CACHE"], str(tmp_path))
    seconds = float(subprocess.check_output(command, env=os.environ | caches))
    record_property("remark", f"VMamba-T's first step, from empty caches, took {seconds:.1f} s.")


@pytest.mark.patience(400)
@_each("compiled")
def test_compiled(suite: str, row: Row, record_property: Recorder) -> None:
    """Each takes minutes to compile."""
    _time(suite, row, record_property)
