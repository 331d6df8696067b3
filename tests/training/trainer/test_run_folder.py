"""Nothing of a run is ever lost, and only its own checkpoint resumes it."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from tests.training.runs import (
    SCHEDULE,
    Classify,
    Fit,
    contents,
    records,
    start,
)

FORMATS = Path(__file__).parents[1] / "formats"


def test_folder_of_a_different_run_is_refused_untouched(tmp_path):
    start(Classify(), tmp_path).run(1)
    before = contents(tmp_path)
    with pytest.raises(ValueError, match=r"different run \(schedule.seed was 0, now 1\)"):
        start(Classify(), tmp_path, replace(SCHEDULE, seed=1))
    assert contents(tmp_path) == before


@pytest.mark.parametrize("name", ["options.json", "metrics.jsonl", "best.safetensors", "last.safetensors"])
def test_foreign_file_is_never_overwritten(tmp_path, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises((ValueError, FileExistsError), match=name):
        start(Classify(), tmp_path)


def test_weights_without_their_checkpoint_are_never_overwritten(tmp_path):
    start(Classify(), tmp_path).run(1)
    (tmp_path / "checkpoint.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match="would overwrite"):
        start(Classify(), tmp_path)


def test_run_that_never_made_a_step_leaves_the_folder_free(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(ZeroDivisionError):
        start(Classify(lambda *_: 1 / 0), tmp_path).run()
    assert contents(tmp_path) == {"notes.txt": b"mine"}


@pytest.mark.parametrize(
    ("version", "schedule"),
    [(1, SCHEDULE), (2, replace(SCHEDULE, average_decay=0.9, decay="plateau", patience=0)), (3, SCHEDULE)],
)
def test_run_folder_of_each_format_resumes(tmp_path, version, schedule):
    shutil.copytree(FORMATS / f"run_v{version}", tmp_path / "old")
    recipe = Classify()
    start(recipe, tmp_path / "old", schedule).run()
    start(Classify(), tmp_path / "new", schedule).run()
    assert recipe.calls == 5
    old, new = ([record["loss"] for record in records(tmp_path / name)] for name in ("old", "new"))
    assert old == pytest.approx(new, rel=1e-4)


@pytest.mark.parametrize("kept", ["best.safetensors", "metrics.jsonl", "tensorboard"])
def test_tidied_run_is_never_overwritten(tmp_path, kept):
    start(Fit(), tmp_path / "whole").run()
    (tmp_path / "tidy").mkdir()
    for name in ("options.json", kept):
        (tmp_path / "whole" / name).rename(tmp_path / "tidy" / name)
    with pytest.raises(FileNotFoundError, match=f"would overwrite .*{kept}"):
        start(Fit(), tmp_path / "tidy")


@pytest.mark.parametrize(
    ("version", "damage"),
    [
        (1, lambda whole: whole[:-400] + bytes(400)),
        (3, lambda whole: whole[: 2 * len(whole) // 3].ljust(len(whole), b"\0")),
        (3, lambda whole: whole[:-500] + bytes([whole[-500] ^ 1]) + whole[-499:]),
        (3, lambda whole: whole.replace(b'"step\\": 4', b'"step\\": 5')),
        (3, lambda whole: whole[:-1]),
    ],
)
def test_damaged_checkpoint_is_refused(tmp_path, version, damage):
    path = shutil.copytree(FORMATS / f"run_v{version}", tmp_path / "run") / "checkpoint.safetensors"
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match=r"checkpoint\.safetensors is damaged"):
        start(Classify(), path.parent)


def test_checkpoint_of_another_run_is_refused(tmp_path):
    start(Fit(), tmp_path / "mine").run(1)
    start(Fit(), tmp_path / "other", replace(SCHEDULE, seed=1)).run(2)
    shutil.copy(tmp_path / "other/checkpoint.safetensors", tmp_path / "mine")
    with pytest.raises(ValueError, match=r"is another run's \(schedule.seed"):
        start(Fit(), tmp_path / "mine")


@pytest.mark.parametrize(
    ("inputs", "changes", "advice"),
    [
        ({"data": "other"}, {"seed": 1}, "give the data and starting weights"),
        ({}, {"batch_size": 3}, "keep that product"),
        ({}, {"seed": 1}, "as --options"),
    ],
)
def test_advice_suits_what_has_changed(tmp_path, inputs, changes, advice):
    start(Fit(), tmp_path).run(1)
    recipe = Fit()
    recipe.inputs = lambda: inputs
    with pytest.raises(ValueError, match=advice):
        start(recipe, tmp_path, replace(SCHEDULE, **changes))
