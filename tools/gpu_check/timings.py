"""Items that time `fastcrop bench`'s rows one by one, so that a crash costs only its own."""

import os
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path
from typing import Any

import pytest

from fastcrop.bench import load_suite
from fastcrop.bench.harness import machine, report
from fastcrop.bench.harness.case import run_case
from tools.gpu_check.candidates import TUNED_SHAPES
from tools.gpu_check.workloads import DEVICE, REHEARSING, SETTINGS

Recorder = Callable[[str, Any], None]
Row = tuple[Any, ...]

_OPERATORS = ("ss2d", "scan", "attention")
_ROWS = [(suite, row) for suite in (*_OPERATORS, "backbone") for row in load_suite(suite).rows(SETTINGS)]
_COMPILED = [(suite, row) for suite, row in _ROWS if suite == "backbone" and row[-1]]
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
    return any(row[: len(shape)] == shape for shape in TUNED_SHAPES.get(suite, []))


def _each(rows: list[tuple[str, Row]]) -> pytest.MarkDecorator:
    names = [f"{suite}-{'x'.join(map(str, row))}" for suite, row in rows]
    return pytest.mark.parametrize(("suite", "row"), rows, ids=names)


def _by_urgency(rows: list[tuple[str, Row]]) -> list[tuple[str, Row]]:
    """`--quick`'s and the tuned rows, then every suite's others in turn."""

    def urgency(entry: tuple[str, Row]) -> float:
        suite, row = entry
        quick, every = (load_suite(suite).rows(replace(SETTINGS, quick=quick)) for quick in (True, False))
        return -1 if row in quick or _is_tuned(suite, row) else every.index(row) / len(every)

    return sorted(rows, key=urgency)


@cache
def _limits() -> machine.Limits:
    return machine.measure_limits(DEVICE, SETTINGS.dtype)


@cache
def _machine() -> str:
    return machine.summary(machine.describe(DEVICE))


def _time(suite: str, row: Row, record_property: Recorder) -> None:
    result = run_case(load_suite(suite).case(row, SETTINGS), SETTINGS, _limits())
    assert result.ours, result.notes
    speed_ups = {name: report.speed_up(result.ours, peer) for name, peer in result.peers.items()}
    figures = {"suite": suite, "tuned": _is_tuned(suite, row), "speed_ups": speed_ups}
    record_property("timing", figures | asdict(result) | {"limits": asdict(_limits())})
    limits = report.limits_line(_limits(), str(SETTINGS.dtype).removeprefix("torch."))
    record_property("remark", f"{_machine()}\n{limits}")
    assert result.backend == ("cpu" if REHEARSING else "triton")
    assert [note for note in result.notes if "differs" in note or note.startswith("fastcrop")] == []


# Only FlexAttention compiles for a batch size; the backbone's kernels are the cores'.
@_each(sorted({(s, row if s == "attention" else (1, *row[1:])) for s, row in _ROWS if s in _OPERATORS}))
def test_warm_up(suite: str, row: Row) -> None:
    """Compiles a row's kernels, and the peers', while there are cores to share that."""
    case = load_suite(suite).case(row, SETTINGS)
    for peer in case.peers.values():
        with suppress(Exception):  # timing the row reports it
            peer.work()
    assert case.ours.work().isfinite().all()


@_each(_by_urgency([entry for entry in _ROWS if entry not in _COMPILED]))
def test_time(suite: str, row: Row, record_property: Recorder) -> None:
    _time(suite, row, record_property)


@pytest.mark.patience(120)
def test_first_backbone_step(tmp_path: Path, record_property: Recorder) -> None:
    command = [sys.executable, "-c", _FIRST_STEP, DEVICE.type, "32" if REHEARSING else "224"]
    seconds = float(subprocess.check_output(command, env=os.environ | {"TRITON_CACHE_DIR": str(tmp_path)}))
    record_property("remark", f"VMamba-T's first step, from an empty Triton cache, took {seconds:.1f} s.")


@pytest.mark.patience(400)
@_each(_COMPILED)
def test_time_compiled(suite: str, row: Row, record_property: Recorder) -> None:
    """Last, because each takes minutes to compile."""
    _time(suite, row, record_property)
