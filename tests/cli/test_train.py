import json
import signal
import subprocess
import sys
from argparse import ArgumentParser
from statistics import fmean

import pytest
import torch

from fastcrop.cli import train
from fastcrop.training import create_model, load_model, save_model
from tests.training.samples import TINY_AESCROP, TINY_BACKBONE, make_gaic


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return make_gaic(tmp_path_factory.mktemp("gaic"), train=3)


def run(data, out, *flags):
    parser = ArgumentParser()
    train.add_arguments(parser)
    return train.run(parser.parse_args(map(str, ["aescrop", "--data", data, "--out", out, *flags])))


def records(out):
    return [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]


def test_starter_trains_reports_and_saves(data, tmp_path, capsys):
    assert run(data, tmp_path, "--preset", "starter", "--max-steps", 2, "--seed", 7, "--device", "cpu") == 0
    printed = capsys.readouterr().out
    for phrase in ("starts from scratch", "cpu kernels", "img/s", "constant box", "Saved at step 2"):
        assert phrase in printed
    assert [(line["step"], "validation" in line) for line in records(tmp_path)][-2:] == [
        (2, False),
        (2, True),
    ]
    assert json.loads((tmp_path / "options.json").read_text())["schedule"]["seed"] == 7
    assert load_model(tmp_path / "best.safetensors").config.prior == "saliency"
    assert (tmp_path / "best.safetensors").stat().st_size < 10_000_000


def test_mcab_uses_the_given_classifier_and_backbone(data, tmp_path):
    classifier = create_model("vmamba", **TINY_BACKBONE, num_classes=9)
    backbone = create_model("vmamba", width=32, depths=(1, 2, 4))
    save_model(classifier, tmp_path / "classifier.safetensors")
    torch.save({"model": backbone.state_dict()}, tmp_path / "backbone.pth")
    flags = ["--preset", "starter", "--prior", "mcab", "--max-steps", 1, "--backbone-learning-rate", 0]
    flags += ["--classifier-weights", tmp_path / "classifier.safetensors"]
    run(data, tmp_path / "run", *flags, "--backbone-weights", tmp_path / "backbone.pth")
    model = load_model(tmp_path / "run/last.safetensors")
    torch.testing.assert_close(model.classifier.state_dict(), classifier.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(
        model.backbone.layers.state_dict(), backbone.layers.state_dict(), rtol=0, atol=0
    )
    with pytest.raises(ValueError, match=r"different run \(inputs.backbone_weights was"):
        run(data, tmp_path / "run", *flags)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "needs a trained composition classifier.*--prior saliency"),
        (["--prior", "none", "--classifier-weights", "x"], "is for --prior mcab"),
        (["--classifier-weights", "absent.safetensors"], "no weights file at absent"),
        (["--preset", "starter", "--batch-size", 0], "batch_size must be at least 1"),
        (["--preset", "starter", "--learning-rate", "nan"], "learning_rate must be"),
        (["--preset", "starter", "--max-steps", 0], "max_steps must be at least 1"),
        (["--preset", "starter", "--device", "cuda:99"], "'cuda:99' is not available"),
        (["--preset", "starter", "--backbone", "resnet"], "backbone must be one of"),
    ],
)
def test_bad_options_stop_before_anything_is_written(data, tmp_path, flags, message):
    with pytest.raises((ValueError, OSError), match=message):
        run(data, tmp_path / "run", *flags)
    assert not (tmp_path / "run").exists()


def test_a_cropper_is_not_taken_for_a_classifier(data, tmp_path):
    save_model(create_model("aescrop", **TINY_AESCROP), tmp_path / "cropper.safetensors")
    with pytest.raises(ValueError, match="holds a cropper .*, not a composition classifier"):
        run(data, tmp_path / "run", "--classifier-weights", tmp_path / "cropper.safetensors")


@pytest.mark.parametrize("module", ["scipy.optimize"])
def test_missing_library_names_the_extra(data, tmp_path, monkeypatch, module):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match="needs the train extra"):
        run(data, tmp_path, "--preset", "starter")


def test_terminated_program_saves_and_exits_with_the_signal(data, tmp_path, pytestconfig):
    script = "import sys; from tests.cli.test_train import run; sys.exit(run(*sys.argv[1:]))"
    command = [sys.executable, "-c", script, data, tmp_path, "--preset", "starter", "--epochs", "10000"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=pytestconfig.rootpath) as process:
        next(line for line in process.stdout if line.startswith("epoch 2/"))
        process.terminate()
        printed = process.stdout.read()
    assert process.returncode == 128 + signal.SIGTERM
    assert f"Saved at step {records(tmp_path)[-1]['step']} " in printed


def test_loss_falls_on_real_photographs(real_data, tmp_path):
    run(real_data / "GAIC", tmp_path, "--preset", "starter", "--batch-size", 4, "--max-steps", 40)
    losses = [line["loss"] for line in records(tmp_path) if "loss" in line]
    assert fmean(losses[-5:]) < 0.6 * fmean(losses[:5])
