"""The GPU check goes on past whatever goes wrong, and says what it did not get to."""

import re

import pytest

from fastcrop.bench.harness.case import Contender
from tools.gpu_check import __main__ as command
from tools.gpu_check import needs
from tools.gpu_check.stages import Stage, run_stages
from tools.gpu_check.summary import summarise

ITEMS = """
import os, threading, pytest
def test_fails(): raise ValueError("a wrong sum")
def test_crashes(): os._exit(3)
@pytest.mark.patience(0.1)
def test_hangs(): threading.Event().wait()
def test_lacks_a_package(): import no_such_package
def test_passes(record_property): record_property("remark", "a figure")
def test_outlasts_its_stage(): threading.Event().wait()
"""


@pytest.fixture
def items(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTEST_ADDOPTS", raising=False)  # these items are outside the project's options
    (tmp_path / "items.py").write_text(ITEMS)
    return str(tmp_path / "items.py")


def test_it_outlives_a_spent_share_a_failure_a_crash_and_a_hang(items, tmp_path):
    stages = [
        Stage("endless", 1, [f"{items}::test_outlasts_its_stage"], patience=10_000),
        Stage("troubled", 2000, [items, "--deselect", "items.py::test_outlasts", f"--rootdir={tmp_path}"]),
    ]
    records = run_stages(stages, "", 600, tmp_path / "out")
    outcomes = {
        record["item"].partition("::")[2]: record["outcome"] for record in records if "item" in record
    }
    failed = dict.fromkeys(["test_fails", "test_crashes", "test_hangs"], "failed")
    assert outcomes == failed | {"test_passes": "passed", "test_lacks_a_package": "skipped"}
    text, complete = summarise(records)
    assert not complete
    for part in (
        "a figure",
        "ValueError: a wrong sum",
        "endless: out of time",
        "needs no_such",
        "3 failed, 1 passed",
    ):
        assert part in text
    with pytest.raises(FileExistsError):
        run_stages(stages, "", 600, tmp_path / "out")


@pytest.mark.parametrize(
    ("planned", "tally"),
    [(["a"], "1 passed\n"), (["a", "b"], "1 not run, 1 passed\n"), ([], "Nothing was run")],
)
def test_a_run_is_complete_only_if_all_that_was_planned_ran(planned, tally):
    done = [{"item": item, "outcome": "passed", "figures": {}} for item in planned[:1]]
    records = [{"planned": planned}, *done, {"ending": "finished", "seconds": 1}]
    text, complete = summarise([record | {"stage": "only"} for record in records])
    assert tally in text
    assert complete == (planned == ["a"])


def test_means_are_against_the_fastest_peer():
    def row(name, **speed_ups):
        timing = {"suite": "scan", "name": name, "backward": True, "tuned": False, "notes": []}
        timing |= {"ours": {"replay_seconds": 1e-3}, "speed_ups": speed_ups | {"fastcrop cuda": 4}}
        return {"stage": "time", "item": name, "outcome": "passed", "figures": {"timing": timing}}

    text, _ = summarise([row("a, N=1", one=2, other=5), row("b, N=1", one=9, other=8)])
    assert "scan N=1, held out: 4.00x the fastest peer over 2 rows; worst 2.00x at a" in text
    assert "scan N=1, CUDA C++: 1.00x" in text


@pytest.fixture
def a_missing_peer(monkeypatch):
    monkeypatch.setattr(
        needs, "_NEEDS", [needs.Need("Bring it", needs._module("no_such_peer"), ("attention",))]
    )


@pytest.mark.usefixtures("a_missing_peer")
def test_a_missing_peer_stops_it_before_anything_runs(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr("sys.argv", ["gpu_check", "--out", str(tmp_path / "out")])
    with pytest.raises(SystemExit, match="--go-on"):
        command.main()
    assert re.fullmatch(r"Bring it .*no_such_peer.*\nGive --gaic .*\n", capsys.readouterr().err)
    assert not (tmp_path / "out").exists()


@pytest.mark.usefixtures("a_missing_peer")
def test_only_a_full_set_of_compiled_peers_gives_a_ratio():
    peers = {"kernel": Contender(list), "loop": Contender(list, replayable=False)}
    assert list(needs.real_peers("ss2d", peers)) == ["kernel"]
    assert needs.real_peers("attention", peers) == {}
