import json
from dataclasses import replace

import pytest
import torch

from fastcrop.bench.harness.case import Settings
from fastcrop.bench.harness.machine import Limits
from fastcrop.bench.peers import plain_model
from fastcrop.bench.peers import vmamba as vmamba_peer
from fastcrop.bench.peers.plain_loop import PlainLoop, plain_epoch
from fastcrop.bench.suites import training
from fastcrop.cli import main
from fastcrop.testing import relative_error
from fastcrop.training.aescrop import composition, detection, recipe
from fastcrop.training.aescrop.network import AesCropConfig
from fastcrop.training.backbones.vmamba import EncoderConfig
from fastcrop.training.recipe import Preset
from fastcrop.training.schedule import Schedule
from tests.training.samples import TINY_AESCROP

SETTINGS = Settings(torch.device("cpu"), torch.float32, quick=True)
NEEDS_VMAMBA = pytest.mark.skipif(not vmamba_peer.is_installed(), reason="needs VMamba on PYTHONPATH")


@pytest.fixture(autouse=True)
def tiny(monkeypatch):
    config, schedule = AesCropConfig(**TINY_AESCROP | {"prior": "mcab"}), Schedule(batch_size=8)
    monkeypatch.setitem(recipe.PRESETS, "small", Preset("tiny", config, schedule))
    monkeypatch.setitem(detection.PRESETS, "small", Preset("tiny", replace(config, prior="none"), schedule))
    classifier = EncoderConfig(config.image_size, config.backbone)
    monkeypatch.setitem(composition.PRESETS, "small", Preset("tiny", classifier, schedule))
    monkeypatch.setattr(training, "_SIZE", (60, 48))
    monkeypatch.setattr(training, "_COCO_SIZE", (60, 48))


@pytest.mark.parametrize("authors", [False, pytest.param(True, marks=NEEDS_VMAMBA)])
@pytest.mark.parametrize("name", training.STAGES)
def test_the_plain_loop_has_the_trainers_loss_and_gradients(tmp_path, name, authors):
    loop = PlainLoop(*training.STAGES[name](tmp_path, "small", 9), SETTINGS)
    models = loop.models(authors=authors)
    losses = loop.first_losses(*models)
    assert relative_error(*losses) < 1e-5
    sum(losses).backward()
    ours, theirs = (
        torch.cat([p.grad.flatten() for _, p in sorted(model.named_parameters()) if p.requires_grad])
        for model in models
    )
    assert relative_error(theirs, ours) < 1e-4


def test_a_baseline_that_computes_something_else_is_not_timed(tmp_path, monkeypatch):
    monkeypatch.setattr(plain_model, "_grad_cam", lambda *_, **__: None)
    epoch = plain_epoch(*training.STAGES["aescrop"](tmp_path, "small", 9), SETTINGS, authors=False)
    with pytest.raises(ValueError, match="its loss differs"), epoch:
        pass


def test_each_stage_is_timed_beside_the_plain_loop_and_without_each_measure(tmp_path, monkeypatch):
    monkeypatch.setattr("fastcrop.bench.harness.job._RUNS", 1)
    monkeypatch.setattr("fastcrop.bench.harness.machine.measure_limits", lambda *_: Limits(1, 1))
    monkeypatch.setattr(vmamba_peer, "runs_on", lambda device: False)
    monkeypatch.setenv("FASTCROP_CACHE", str(tmp_path / "cache"))
    assert main(["bench", "--only", "training", "--device", "cpu", "--json", str(tmp_path / "out.json")]) == 0
    results = json.loads((tmp_path / "out.json").read_text())["results"]
    assert [(result["name"], result["count"]) for result in results] == [
        (name, 32) for name in training.STAGES
    ]
    without = [f"fastcrop, {change}" for change in ("no cache", "with prefetching", "no fused optimiser")]
    assert all(list(result["peers"]) == ["plain loop, our backbone", *without] for result in results)
    assert not (tmp_path / "cache").exists()
