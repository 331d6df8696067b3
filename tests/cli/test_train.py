import json
import signal
import sys
from argparse import ArgumentParser
from statistics import fmean
from unittest.mock import Mock

import pytest
import torch

from fastcrop.cli import train
from fastcrop.training import create_model, load_model, save_model
from tests.training.runs import children, records
from tests.training.samples import TINY_AESCROP, TINY_BACKBONE, make_gaic


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return make_gaic(tmp_path_factory.mktemp("gaic"), train=3)


def run(data, out, *flags):
    parser = ArgumentParser()
    train.add_arguments(parser)
    return train.run(parser.parse_args(map(str, ["aescrop", "--data", data, "--out", out, *flags])))


def test_starter_trains_reports_and_saves(data, tmp_path, capsys):
    flags = "--preset", "starter", "--max-steps", 2, "--validate-every", 1, "--seed", 7, "--device", "cpu"
    assert run(data, tmp_path, *flags) == 0
    printed = capsys.readouterr().out
    for phrase in (
        "starts from scratch",
        "cpu kernels",
        "img/s",
        "waiting for data",
        "constant box",
        "Saved at step 2",
    ):
        assert phrase in printed
    assert records(tmp_path)[-1]["step"] == records(tmp_path, "validation")[-1]["step"] == 2
    assert json.loads((tmp_path / "options.json").read_text())["schedule"]["seed"] == 7
    assert load_model(tmp_path / "best.safetensors").config.prior == "learnt"
    assert (tmp_path / "best.safetensors").stat().st_size < 10_000_000


@pytest.mark.parametrize(
    ("size", "advice"),
    [
        (8, "--batch-size 4 --accumulation 2"),
        (9, "--batch-size 3 --accumulation 3"),
        (1, "1: choose a smaller"),
    ],
)
def test_running_out_of_memory_says_what_to_change(data, tmp_path, monkeypatch, size, advice):
    monkeypatch.setattr(
        "fastcrop.training.trainer.step.Step.update", Mock(side_effect=torch.OutOfMemoryError)
    )
    with pytest.raises(ValueError, match=f"out of memory.*{advice}"):
        run(data, tmp_path, "--preset", "small", "--prior", "none", "--batch-size", size)


def test_mcab_uses_the_given_classifier_and_backbone(data, tmp_path):
    classifier = create_model("vmamba", **TINY_BACKBONE, num_classes=9)
    backbone = create_model("vmamba", width=32, depths=(1, 2, 4))
    save_model(classifier, tmp_path / "classifier.safetensors")
    torch.save({"model": backbone.state_dict()}, tmp_path / "backbone.pth")
    flags = ["--preset", "small", "--prior", "mcab", "--max-steps", 1, "--backbone-learning-rate", 0]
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
        (["--preset", "starter", "--prior", "mcab"], "learnt, none for an anchored model"),
        (["--preset", "starter", "--detector-weights", "x"], "are for learnt queries"),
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
    with pytest.raises(ValueError, match=r"type aescrop, not a composition classifier"):
        run(data, tmp_path / "run", "--classifier-weights", tmp_path / "cropper.safetensors")


@pytest.mark.parametrize("module", ["scipy.optimize", "tensorboard"])
def test_missing_library_names_the_extra(data, tmp_path, monkeypatch, module):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match="needs the train extra"):
        run(data, tmp_path, "--preset", "small", "--prior", "none")


def train_for_long(data, out):
    sys.exit(run(data, out, "--options", tiny_options(out), "--epochs", 10**6))


def tiny_options(folder):
    (folder / "tiny.json").write_text(json.dumps({"model": {"config": TINY_AESCROP}}))
    return folder / "tiny.json"


def test_terminated_program_saves_and_resumes_from_its_own_options(data, tmp_path, capsys):
    process = children.Process(target=train_for_long, args=(data, tmp_path), daemon=True)
    process.start()
    while process.is_alive() and not (tmp_path / "last.safetensors").exists():
        process.join(0.05)
    process.terminate()
    process.join()
    assert process.exitcode == 128 + signal.SIGTERM
    step = records(tmp_path)[-1]["step"]
    assert run(data, tmp_path, "--options", tmp_path / "options.json", "--max-steps", step + 1) == 0
    assert f"Resuming at step {step} of 1000000" in capsys.readouterr().out


def test_loss_falls_on_real_photographs(real_data, tmp_path):
    flags = ["--preset", "small", "--prior", "saliency", "--batch-size", 4, "--max-steps", 40]
    run(real_data / "GAIC", tmp_path, *flags)
    losses = [line["loss"] for line in records(tmp_path)]
    assert fmean(losses[-5:]) < 0.6 * fmean(losses[:5])
