import json
from types import SimpleNamespace
from unittest import mock

import pytest

from fastcrop.bench.harness.job import Job
from fastcrop.bench.harness.machine import Limits
from fastcrop.cli import main
from fastcrop.training.runtime.extras import import_extra


@pytest.fixture
def bench(monkeypatch, tmp_path, capsys):
    def run(job):
        suite = SimpleNamespace(TITLE="Jobs", cases=lambda settings: [job])
        monkeypatch.setattr("fastcrop.cli.bench.load_suite", lambda name: suite)
        monkeypatch.setattr("fastcrop.bench.harness.machine.measure_limits", lambda *_: Limits(1, 1))
        status = main(["bench", "--quick", "--only", "scan", "--json", str(tmp_path / "out.json")])
        (result,) = json.loads((tmp_path / "out.json").read_text())["results"]
        return status, result, capsys.readouterr().out

    return run


def test_a_job_is_printed_and_recorded_beside_the_peers_that_run(bench):
    ours = mock.Mock()
    status, result, text = bench(Job("folder", 8, "photos", ours, {"plain": list, "broken": lambda: 1 / 0}))
    assert (status, ours.call_count) == (0, 2)
    assert (result["name"], result["count"], list(result["peers"])) == ("folder", 8, ["plain"])
    assert text.count("photos/s") == 2
    assert "folder: broken did not run: ZeroDivisionError" in text


def test_a_plain_install_skips_what_needs_an_extra(bench):
    status, result, text = bench(Job("epoch", 8, "photos", lambda: import_extra("no_such_library")))
    assert (status, result["ours"], result["skipped"]) == (0, None, True)
    assert "epoch: this needs the train extra" in text
    assert "failed" not in text


def test_our_own_failure_fails_the_command(bench):
    status, result, text = bench(Job("folder", 8, "photos", lambda: 1 / 0, {"plain": list}))
    assert (status, result["ours"], result["peers"]) == (1, None, {})
    assert "fastcrop failed" in text
