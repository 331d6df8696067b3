import json
import math

import pytest
import torch
from PIL import Image

from fastcrop.cli import main
from fastcrop.training import create_model, save_model
from fastcrop.training.evaluation.report import bootstrap
from tests.training.aescrop_samples import make_fcdb, make_flms, save_noise
from tests.training.samples import TINY_AESCROP, make_gaic


@pytest.fixture
def model():
    """Every crop of this model is the middle half of each side."""
    model = create_model("aescrop", **TINY_AESCROP | {"prior": "none"})
    for parameter in model.decoder.reference[-1].parameters():
        parameter.data.zero_()
    return model


@pytest.fixture
def evaluate(model, tmp_path, capsys):
    def run(data, *flags):
        save_model(model, tmp_path / "weights")
        status = main(
            ["eval", "aescrop", "--data", str(data), "--weights", str(tmp_path / "weights"), *flags]
        )
        printed = capsys.readouterr()
        if status:
            return printed.err
        return json.loads(printed.out) if "--json" in flags else printed.out

    return run


def test_gaic_names_its_version_and_tie_rule(evaluate, tmp_path):
    root = make_gaic(tmp_path / "gaic", train=1, val=1, test=2)
    others, middle, constant = "0 0 9 9 4\n", "12 15 36 45 4\n", "2 2 46 57 5\n"
    (root / "annotations/test/test0.txt").write_text(others * 4 + middle + constant)  # sixth, and tied
    (root / "annotations/test/test1.txt").write_text(middle)
    exact, tied = evaluate(root, "--json"), evaluate(root, "--json", "--ties", "all")
    assert [exact[key] for key in ("dataset", "split", "images", "ties")] == ["GAICv2", "test", 2, "exact"]
    assert [exact[f"acc_{key}"] for key in ("1_5", "4_5", "mean_5", "1_10", "mean")] == [50, 50, 50, 100, 75]
    assert (tied["ties"], tied["acc_1_5"]) == ("all", 100)
    assert exact["baselines"]["constant box"]["acc_1_5"] == 50
    assert (exact["intervals"]["acc_1_5"], exact["gain_intervals"]["acc_1_5"]) == ([0, 100], [-100, 100])
    printed = evaluate(root, "--split", "val")
    for phrase in ("GAICv2, val split: 1 images", "constant box", "Ties (exact)"):
        assert phrase in printed


def test_fcdb_leaves_out_what_cannot_be_judged_and_counts_it(evaluate, tmp_path):
    crops = {"a.jpg": [15, 12, 30, 24], "over.jpg": [15, 12, 47, 24], "far.jpg": [15, 12, 48, 24]}
    for name in crops:
        save_noise(tmp_path / "data" / name)
    Image.new("L", (500, 374), 200).save(tmp_path / "data/card.jpg", "PNG")
    make_fcdb(tmp_path, crops | {"card.jpg": [0, 0, 400, 300], "dead.jpg": [0, 0, 9, 9]})
    result = evaluate(tmp_path, "--json")
    assert (result["dataset"], result["images"], result["listed"]) == ("FCDB", 2, 5)
    assert result["left_out"] == {"missing": 1, "placeholder": 1, "misfit": 1}
    assert (result["iou"], result["displacement"]) == pytest.approx(((1 + 2 / 3) / 2, 0.25 / 4 / 2))
    assert "Used 2 of 5 photographs" in evaluate(tmp_path)
    assert "ties are between GAIC's scores" in evaluate(tmp_path, "--ties", "all")
    assert "cropping_training_set.json is missing" in evaluate(tmp_path, "--split", "val")


def test_real_fcdb(evaluate, real_data):
    result = evaluate(real_data / "FCDB", "--json")
    assert result["left_out"]["placeholder"] >= 1
    assert result["left_out"]["misfit"] == 0
    assert result["images"] + sum(result["left_out"].values()) == 345


def test_flms_takes_the_nearest_of_several_crops(evaluate, tmp_path):
    crops = {"a.jpg": [[0, 0, 9, 9], [-1, -1, -1, -1], [12, 30, 36, 90]], "b.jpg": [[12, 30, 48, 90]]}
    make_flms(tmp_path, crops)
    result = evaluate(tmp_path, "--json")
    assert (result["dataset"], result["images"]) == ("FLMS", 2)
    assert (result["iou"], result["displacement"]) == pytest.approx(((1 + 2 / 3) / 2, 0.25 / 4 / 2))
    assert 0.2 < result["baselines"]["constant box"]["iou"] < 0.4


@pytest.mark.parametrize(
    ("name", "contents", "fault"),
    [
        ("notes.txt", "", "is not a dataset's folder"),
        ("500_image_dataset.mat", "text", "expected a MATLAB file"),
        ("cropping_testing_set.json", "[{", "cannot be read as JSON"),
        ("cropping_testing_set.json", '[{"url": "a", "crop": [1]}]', "entry 1: expected"),
        ("cropping_testing_set.json", '[{"url": "a", "crop": [1, 1, 1, 1]}]', "can be used: 1 missing"),
    ],
)
def test_faulty_dataset_is_named(evaluate, tmp_path, name, contents, fault):
    (tmp_path / name).write_text(contents)
    assert fault in evaluate(tmp_path)


def test_damaged_weights_give_no_figures(evaluate, model, tmp_path):
    model.box_head[-1].bias.data[0] = math.nan
    assert "answer for 'test0.jpg' is not finite" in evaluate(make_gaic(tmp_path, test=1))


def test_bootstrap_is_seeded_and_as_wide_as_theory_says():
    scores = {"x": torch.randn(400)}
    low, high = bootstrap(scores, 0)["x"]
    mean, reach = scores["x"].mean().item(), 1.96 * scores["x"].std().item() / 20
    assert (low, high) == pytest.approx((mean - reach, mean + reach), abs=0.1 * reach)
    assert bootstrap(scores, 0) == {"x": (low, high)} != bootstrap(scores, 1)
