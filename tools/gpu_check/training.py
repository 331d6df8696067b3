"""An item that trains AesCrop's paper preset on GAIC's photographs, through `fastcrop train`."""

import json
import os
import re
from pathlib import Path
from statistics import fmean

import pytest
import torch

from fastcrop.cli import main
from fastcrop.training import save_model
from fastcrop.training.aescrop.classifier import CompositionClassifier
from fastcrop.training.aescrop.composition import CompositionRecipe
from tools.gpu_check.settings import REHEARSING, Recorder

_PRESET, _STEPS = ("small", 12) if REHEARSING else ("paper", 200)


def test_aescrop_trains(tmp_path: Path, capsys: pytest.CaptureFixture, record_property: Recorder) -> None:
    """MCAB's classifier is untrained, which costs the same as a trained one."""
    if not (gaic := os.environ.get("FASTCROP_GAIC")):
        pytest.skip("needs --gaic")
    classifier, out = tmp_path / "classifier.safetensors", tmp_path / "run"
    save_model(CompositionClassifier(CompositionRecipe.presets[_PRESET].config), classifier)
    options = {
        "preset": _PRESET,
        "data": gaic,
        "out": out,
        "classifier-weights": classifier,
        "max-steps": _STEPS,
    }
    status = main(
        ["train", "aescrop", "--no-compile", *(f"--{name}={value}" for name, value in options.items())]
    )
    printed = capsys.readouterr()
    assert status == 0, printed.err

    *_, (speed, kernels) = re.findall(r"([\d.]+ img/s.*data) +(\w+) kernels", printed.out)
    steps = map(json.loads, (out / "metrics.jsonl").read_text().splitlines())
    losses = [step["loss"] for step in steps if "loss" in step]
    first, last = fmean(losses[: _STEPS // 4]), fmean(losses[-_STEPS // 4 :])
    record_property(
        "remark",
        f"AesCrop's {_PRESET} preset, {_STEPS} steps without torch.compile: {speed}, {kernels} kernels, "
        f"{torch.cuda.max_memory_allocated() / 1e9:.1f} GB at the peak, loss {first:.3f} to {last:.3f}.",
    )
    assert kernels == ("cpu" if REHEARSING else "triton")
    assert last < first
