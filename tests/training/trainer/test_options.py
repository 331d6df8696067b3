import json
from dataclasses import replace
from pathlib import Path

import pytest

from fastcrop.training.aescrop.network import AesCropConfig
from fastcrop.training.aescrop.recipe import CropRecipe
from fastcrop.training.recipe import Preset
from fastcrop.training.schedule import Schedule
from fastcrop.training.trainer.options import MAX_FILE_BYTES, configure
from tests.training.runs import SCHEDULE, cropper, start
from tests.training.samples import TINY_AESCROP, make_gaic

PRESET = Preset(
    "tiny", *((AesCropConfig(**TINY_AESCROP), replace(SCHEDULE, decay="cosine"), {"flips": True}))
)


def from_file(tmp_path, text, encoding="utf-8", **flags):
    (tmp_path / "mine.json").write_bytes(text.encode(encoding))
    return configure(CropRecipe, tmp_path, PRESET, tmp_path / "mine.json", flags)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_file_changes_the_preset_and_flags_change_both(tmp_path, encoding):
    options = {
        "model": {"config": {"queries": 7, "prior": "mcab", "backbone": {"width": 6}}},
        "schedule": {"epochs": 8, "seed": 4, "learning_rate": 1},
        "recipe": {"jitter": False, "backbone_weights": "start.pth"},
    }
    recipe, schedule = from_file(tmp_path, json.dumps(options), encoding, seed=0, epochs=None, prior="none")
    config = replace(
        PRESET.config, queries=7, prior="none", backbone=replace(PRESET.config.backbone, width=6)
    )
    assert recipe == CropRecipe(tmp_path, config, Path("start.pth"), flips=True, jitter=False)
    assert schedule == replace(PRESET.schedule, epochs=8, learning_rate=1)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{\n"schedule": {,}}', "as JSON.*line 2"),
        ("[" * 10**5, "as JSON"),
        (" " * (MAX_FILE_BYTES + 1), "at most 1 MiB"),
        ("[]", "expected an object"),
        ('{"epochs": 3}', "no option 'epochs'; choose from model, schedule"),
        ('{"schedule": {"epochs": 3, "epochs": 4}}', "'epochs' is repeated"),
        ('{"schedule": {"epochs": 2.5}}', "schedule.epochs must be a whole number"),
        ('{"schedule": {"decay": "linear"}}', "decay must be one of step, cosine, plateau"),
        ('{"schedule": {"average_decay": 1}}', "average_decay must be below 1"),
        ('{"recipe": {"flips": "false"}}', "recipe.flips must be true or false"),
        ('{"model": {"config": {"backbone": {"depths": [1.5]}}}}', "backbone.depths must be a list like"),
        ('{"model": {"config": {"backbone": 3}}}', "backbone must be an object or a name"),
        ('{"model": {"config": {"backbone": {"mlp_ratio": -1}}}}', "mlp_ratio must not be negative"),
        ('{"format": "fastcrop-options", "version": 99}', "upgrade fastcrop"),
    ],
    ids=lambda text: text[:30],
)
def test_faulty_file_is_named(tmp_path, text, message):
    with pytest.raises(ValueError, match=f"mine.json.*{message}"):
        from_file(tmp_path, text)


def test_older_run_resumes_from_its_own_options_whatever_the_preset_has_become(tmp_path):
    start(cropper(make_gaic(tmp_path, train=2, val=1)), tmp_path / "run").run(1)
    file = tmp_path / "run/options.json"
    options = json.loads(file.read_text())
    released = json.loads((Path(__file__).parents[1] / "formats/run_v1/options.json").read_text())
    del options["model"]["config"]["dropout"]  # as if the field had come later
    file.write_text(json.dumps(released | {name: options[name] for name in ("model", "inputs")}))

    preset = Preset(
        "tiny", *((replace(PRESET.config, dropout=0.5), Schedule(average_decay=0.5), {"flips": True}))
    )
    recipe, schedule = configure(CropRecipe, tmp_path, preset, file, {})
    assert start(recipe, tmp_path / "run", schedule).position.step == 1
    with pytest.raises(ValueError, match=r"recipe.flips was False, now True.*--options .*options\.json"):
        start(replace(recipe, flips=True), tmp_path / "run", schedule)
    with pytest.raises(ValueError, match="batch_size x accumulation x processes was 2, now 4"):
        start(recipe, tmp_path / "run", replace(schedule, accumulation=2))
