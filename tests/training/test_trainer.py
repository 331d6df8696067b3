import errno
import json
import math
import os
import shutil
import signal
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from fastcrop.training import create_model, devices, trainer
from fastcrop.training.aescrop.network import AesCropConfig
from fastcrop.training.aescrop.recipe import CropRecipe
from fastcrop.training.recipe import Recipe, Split
from fastcrop.training.schedule import Schedule
from fastcrop.training.trainer import Trainer
from tests.golden import fill
from tests.training.samples import TINY_AESCROP, make_gaic

SCHEDULE = Schedule(epochs=3, batch_size=2, learning_rate=1e-2, backbone_learning_rate=1e-3, warmup_steps=2)
UNREPEATABLE = ("tensorboard", ".fastcrop.lock")


class Classify(Recipe):
    """A task that is not cropping: five images in two classes, so three steps an epoch."""

    monitor = "score"

    def __init__(self, spoil=lambda call, model, loss: loss, scores=()):
        self.spoil, self.calls, self.scores = spoil, 0, iter(scores)

    def build_model(self):
        model = create_model("vmamba", width=4, depths=(1,), mlp_ratio=0, num_classes=2)
        model.load_state_dict(
            fill.state_dict({key: value.shape for key, value in model.state_dict().items()})
        )
        model.register_buffer("batches_seen", torch.zeros(()))
        return model

    def inputs(self):
        return {"data": "noise"}

    def load(self, split):
        labels = {"images": fill.noise("images", (5, 3, 8, 8)), "classes": torch.arange(5) % 2}
        return Split([f"image {index}" for index in range(5)], labels=labels)

    def losses(self, model, batch):
        self.calls += 1
        model.batches_seen += 1
        loss = F.cross_entropy(model(batch["images"]), batch["classes"], reduction="sum") / batch["examples"]
        return {"loss": self.spoil(self.calls, model, loss)}

    def predict(self, model, batch):
        return {"logits": model(batch["images"])}

    def figures(self, predictions, data):
        return {"score": next(self.scores, 0.0)}


def start(recipe, out, schedule=SCHEDULE):
    return Trainer(recipe, schedule, out, "cpu")


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name not in UNREPEATABLE}


def steps(folder):
    records = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [record for record in records if "loss" in record]


@pytest.fixture(scope="module")
def cropping(tmp_path_factory):
    """Makes AesCrop's recipe, with jitter and all its dropouts; and the files of an uninterrupted run."""
    root = tmp_path_factory.mktemp("cropping")
    make_gaic(root, train=5, val=1)

    def recipe():
        return CropRecipe(root, AesCropConfig(**TINY_AESCROP))

    start(recipe(), root / "run").run()
    return recipe, contents(root / "run")


def during_step(run, number, action):
    losses = run.recipe.losses

    def interrupted(*args):
        if run.position.step + 1 == number:
            action()
        return losses(*args)

    run.recipe.losses = interrupted
    return run


def test_stopping_and_resuming_gives_the_very_same_files(cropping, tmp_path):
    recipe, expected = cropping
    for limit in (1, 3, 5, 2, None, None):
        start(recipe(), tmp_path).run(limit)
    assert contents(tmp_path) == expected


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_interrupt_finishes_the_step_and_saves(cropping, tmp_path, number):
    (recipe, expected), handler = cropping, signal.getsignal(number)
    assert during_step(start(recipe(), tmp_path), 5, lambda: signal.raise_signal(number)).run() == number
    assert signal.getsignal(number) == handler
    resumed = start(recipe(), tmp_path)
    assert resumed.position.step == 5
    resumed.run()
    assert contents(tmp_path) == expected


@pytest.mark.parametrize(("crash", "seconds", "saved"), [(3, 1e9, 0), (6, 1e9, 3), (6, 0, 5)])
def test_crash_loses_only_the_steps_since_the_checkpoint(
    cropping, tmp_path, monkeypatch, crash, seconds, saved
):
    recipe, expected = cropping
    monkeypatch.setattr(trainer, "SAVE_EVERY_SECONDS", seconds)
    with pytest.raises(ZeroDivisionError):
        during_step(start(recipe(), tmp_path), crash, lambda: 1 / 0).run()
    resumed = start(recipe(), tmp_path)
    assert resumed.position.step == saved
    resumed.run()
    assert contents(tmp_path) == expected


def test_full_disk_leaves_the_last_checkpoint_whole(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    start(Classify(), tmp_path).run(1)
    before = contents(tmp_path)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"No space left.*checkpoint\.safetensors"):
        start(Classify(), tmp_path).run(2)
    monkeypatch.undo()
    start(Classify(), tmp_path).run(1)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    "spoil",
    [
        lambda model, loss: loss * math.nan,
        lambda model, loss: loss + (0 * next(model.parameters())).sqrt().sum(),
    ],
    ids=["loss", "gradient"],
)
def test_step_that_is_not_finite_changes_nothing(tmp_path, spoil):
    run = start(Classify(lambda call, model, loss: spoil(model, loss) if call == 2 else loss), tmp_path)
    run.run(1)
    before = load_file(tmp_path / "checkpoint.safetensors")
    run.run(2)
    torch.testing.assert_close(load_file(tmp_path / "checkpoint.safetensors"), before, rtol=0, atol=0)
    run.run(3)
    assert [record["skipped"] for record in steps(tmp_path)] == [False, True, False]
    assert steps(tmp_path)[1]["gradient_norm"] is None
    assert start(Classify(), tmp_path).position.skipped == 1


def test_run_that_keeps_failing_stops_and_names_the_batch(tmp_path):
    recipe = Classify(lambda call, model, loss: loss * math.nan)
    with pytest.raises(ValueError, match=r"20 bad steps in a row.*step 20 .*image \d"):
        start(recipe, tmp_path, replace(SCHEDULE, epochs=9)).run()


def test_best_weights_are_those_of_the_best_epoch(tmp_path):
    start(Classify(scores=[1.0, 3.0]), tmp_path).run(6)
    second_epoch = (tmp_path / "last.safetensors").read_bytes()
    start(Classify(scores=[2.0]), tmp_path).run()
    assert contents(tmp_path)["best.safetensors"] == second_epoch != contents(tmp_path)["last.safetensors"]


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


def test_run_folder_of_format_1_resumes(tmp_path):
    shutil.copytree(Path(__file__).parent / "formats/run_v1", tmp_path / "old")
    recipe = Classify()
    start(recipe, tmp_path / "old").run()
    start(Classify(), tmp_path / "new").run()
    assert recipe.calls == 5
    old, new = ([record["loss"] for record in steps(tmp_path / name)] for name in ("old", "new"))
    assert old == pytest.approx(new, rel=1e-4)


def test_backbone_has_its_own_rate_and_scan_constants_no_decay(cropping, tmp_path):
    run = start(cropping[0](), tmp_path)
    run.run(3)
    settings = {p: (pytest.approx(float(g["lr"])), g["weight_decay"]) for g in run.learner.optimizer.param_groups for p in g["params"]}
    scan = run.model.backbone.layers[0].blocks[0].op
    assert settings[run.model.decoder.queries] == (1e-2, 1e-4)
    assert settings[scan.x_proj_weight] == (1e-3, 1e-4)
    assert settings[scan.A_logs] == settings[scan.Ds] == (1e-3, 0)


def test_schedule_shuffles_each_epoch_warms_up_and_decays():
    first, second = (torch.cat([SCHEDULE.batch(e * 5 + s, 9) for s in range(5)]).tolist() for e in (0, 1))
    assert sorted(first) == sorted(second) == list(range(9))
    assert first != second
    factors = [SCHEDULE.rate_factor(step, 50) for step in (0, 1, 2, 39, 40)]
    assert factors == pytest.approx([1 / 3, 2 / 3, 1, 1, 0.1])


@pytest.mark.parametrize(
    ("gpus", "native", "device", "dtype"),
    [
        (0, False, "cpu", torch.float32),
        (2, True, "cuda:0", torch.bfloat16),
        (1, False, "cuda:0", torch.float32),
    ],
)
def test_gpu_and_bfloat16_are_chosen_when_present(monkeypatch, gpus, native, device, dtype):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: gpus > 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: native)
    assert devices.choose_device() == torch.device(device)
    assert devices.compute_dtype(devices.choose_device()) == dtype
