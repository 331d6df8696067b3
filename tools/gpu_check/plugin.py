"""A pytest plugin for a run that may be cut short: only the GPU's tests, and each outcome saved at once."""

import faulthandler
import os
import re
import sys
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

from tools.gpu_check import records

_MISSING_PACKAGE = re.compile(r"No module named '(?!fastcrop|tests|tools)(\w+)")


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--stage")
    parser.addoption("--results")
    parser.addoption("--patience", type=float)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "patience(seconds): how long this item may take")
    config.pluginmanager.register(Worker(config) if hasattr(config, "workerinput") else Recorder(config))


class Worker:
    """Ends its process when an item hangs or leaves CUDA broken, so that xdist starts a sound one."""

    def __init__(self, config: pytest.Config) -> None:
        self.patience, self.stderr = config.option.patience, os.dup(2)  # items' own is captured

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        items[:] = sorted(filter(_uses_the_gpu, items), key=_urgency)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        marker = item.get_closest_marker("patience")
        faulthandler.dump_traceback_later(
            marker.args[0] if marker else self.patience, exit=True, file=self.stderr
        )
        result = yield
        if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
            try:
                torch.rand(1, device="cuda").item()  # fails for good after a bad access or a failed capture
                torch.cuda.empty_cache()
            except RuntimeError:
                os._exit(1)
        faulthandler.cancel_dump_traceback_later()
        return result


def _uses_the_gpu(item: Any) -> bool:
    """CI has run the other tests."""
    backend = item.callspec.params.get("backend") if hasattr(item, "callspec") else None
    return (
        not item.nodeid.startswith("tests/")
        or bool(item.get_closest_marker("gpu"))
        or backend in ("triton", "cuda")
    )


def _urgency(item: pytest.Item) -> int:
    if item.nodeid.startswith("tests/"):
        return 0 if item.get_closest_marker("gpu") else 1
    return 2 if "sanitizers" in item.nodeid else 0  # by then their kernels are compiled


class Recorder:
    def __init__(self, config: pytest.Config) -> None:
        self.file, self.stage, self.planned = Path(config.option.results), config.option.stage, False

    def pytest_xdist_node_collection_finished(self, ids: list[str]) -> None:
        if not self.planned:
            self.planned = True
            records.append(self.file, stage=self.stage, planned=ids)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._record(report, seconds=0, figures={})

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" or not report.passed:
            self._record(report, seconds=report.duration, figures=dict(report.user_properties))

    def _record(self, report: Any, **more: Any) -> None:
        detail = report.longrepr[2] if isinstance(report.longrepr, tuple) else report.longreprtext
        outcome, detail = report.outcome, "" if report.passed else detail
        if report.failed and (missing := _MISSING_PACKAGE.search(detail + report.capstderr)):
            outcome, detail = "skipped", f"needs {missing[1]}"
        records.append(
            self.file, stage=self.stage, item=report.nodeid, outcome=outcome, detail=detail, **more
        )
