import json
from dataclasses import replace

import pytest
import torch

from fastcrop.cli import main
from fastcrop.training import create_model, load_model, save_model
from fastcrop.training.aescrop import composition, detection, recipe
from fastcrop.training.aescrop.network import AesCropConfig
from fastcrop.training.backbones.vmamba import EncoderConfig
from fastcrop.training.evaluation.predictions import evaluate
from fastcrop.training.photos import normalise
from tests.training.aescrop_samples import make_coco, make_kupcp, save_noise
from tests.training.samples import TINY_AESCROP, TINY_BACKBONE

LEARNER = AesCropConfig(
    image_size=8,
    backbone={"width": 16, "depths": (1,), "drop_path_rate": 0.0},
    prior="none",
    width=32,
    heads=2,
    layers=1,
    feedforward=32,
    queries=4,
    dropout=0.0,
)
BOXES = [[3, 3, 30, 30], [24, 15, 33, 30], [6, 20, 50, 24], [30, 3, 24, 42]]


def overfit(stage, split, steps):
    """The figures on a split, before and after learning it by heart."""
    model, data = stage.build_model(), stage.load(split)
    batch = data.batch(torch.arange(len(data))) | {name: counts.sum() for name, counts in data.counts.items()}
    before, optimizer = evaluate(stage, model, data), torch.optim.Adam(model.parameters(), 4e-3, fused=True)
    rates = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in range(steps):
        optimizer.zero_grad()
        step = {"examples": torch.tensor(len(data)), "random": torch.rand(len(data), stage.draws)}
        stage.losses(model, batch | step)["loss"].backward()
        optimizer.step()
        rates.step()
    return before, evaluate(stage, model, data)


def test_the_classifier_overfits(tmp_path):
    stage = composition.CompositionRecipe(make_kupcp(tmp_path), EncoderConfig(8, LEARNER.backbone))
    before, after = overfit(stage, "test", 60)
    assert before["accuracy"] < 50
    assert after["accuracy"] == 100


def test_the_detector_overfits(tmp_path):
    boxes = [[{"bbox": box, "category_id": 30 * index}] for index, box in enumerate(BOXES)]
    make_coco(tmp_path / "val2017", tmp_path / "instances_val2017.json", [*boxes, []])
    before, after = overfit(detection.DetectionRecipe(tmp_path, LEARNER), "val", 200)
    assert before["ap"] < 10
    assert after["ap"] > 80


def test_the_cropper_overfits(tmp_path):
    (tmp_path / "annotations").mkdir()
    for index, (x, y, w, h) in enumerate(BOXES):
        save_noise(tmp_path / f"images/test/{index}.jpg", seed=index)
        (tmp_path / f"annotations/{index}.txt").write_text(f"{y} {x} {y + h} {x + w} 4.5")
    before, after = overfit(recipe.CropRecipe(tmp_path, LEARNER, jitter=False), "test", 150)
    assert (before["acc_1_5"], after["acc_1_5"]) == (0, 100)


@pytest.mark.parametrize("flips", [False, True])
def test_a_flip_moves_pixels_saliency_and_boxes_together(tmp_path, flips):
    pixels, saliency = torch.zeros(2, 4, 4, 3, dtype=torch.uint8), torch.zeros(2, 1, 4, 4)
    pixels[:, 1:, :1], saliency[:, :, 1:, :1] = 255, 1
    corners, random = torch.tensor([[[0, 0.25, 0.25, 1]]] * 2), torch.tensor([[0.1], [0.9]]).expand(2, 7)
    batch = {"pixels": pixels, "saliency": saliency, "corners": corners, "random": random}
    result = recipe.CropRecipe(tmp_path, LEARNER, flips=flips, jitter=False).augment(batch)
    for index, left in enumerate([3 if flips else 0, 0]):
        assert result["corners"][index].tolist() == [[left / 4, 0.25, (left + 1) / 4, 1]]
        for picture in (result["images"][index, 0], result["saliency"][index, 0]):
            assert picture.gt(0).nonzero().tolist() == [[1, left], [2, left], [3, left]]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("weights")
    models = {
        "classifier": create_model("aescrop_classifier", image_size=24, backbone=TINY_BACKBONE),
        "detector": create_model("aescrop_detector", **TINY_AESCROP | {"prior": "none"}),
    }
    for name, model in models.items():
        for parameter in model.parameters():
            parameter.data.normal_()
        save_model(model, folder / name)
    return folder


def cropper(folder, classifier="classifier", detector="detector", backbone_weights=None, **changes):
    config = AesCropConfig(**TINY_AESCROP | {"prior": "mcab"} | changes)
    return recipe.CropRecipe(
        folder, config, backbone_weights, folder / classifier, folder / detector
    ).build_model()


def test_the_cropper_takes_all_but_the_score_head(files):
    model, images = cropper(files, dropout=0.3).eval(), normalise(torch.rand(2, 24, 24, 3) * 255)
    torch.testing.assert_close(model.classifier(images), load_model(files / "classifier")(images))
    theirs, ours = load_model(files / "detector").state_dict(), model.state_dict()
    assert [name for name in theirs if not torch.equal(theirs[name], ours[name])] == [
        "score_head.weight",
        "score_head.bias",
    ]
    assert model.score_head.bias.sigmoid().item() == pytest.approx(0.01)


@pytest.mark.parametrize(
    ("options", "fault"),
    [
        ({"classifier": "detector"}, "type aescrop_detector, not a composition classifier"),
        ({"detector": "classifier"}, "type aescrop_classifier, not a detector"),
        ({"heads": 4}, "heads is 2 in the file and 4 here"),  # no tensor's shape would show this
        ({"layers": 1}, "layers is 2 in the file and 1 here"),
        ({"backbone": TINY_BACKBONE | {"width": 8}}, "backbone.width is 4 in the file and 8 here"),
        ({"image_size": 32}, "trained at 24 px"),
        ({"backbone_weights": "x"}, "leave --backbone-weights out"),
    ],
)
def test_weights_that_do_not_fit_are_refused(files, options, fault):
    with pytest.raises(ValueError, match=fault):
        cropper(files, **options)


@pytest.mark.parametrize("preset", ["paper", "small"])
def test_presets_of_one_name_fit_each_other(preset):
    classifier, detector, config = (
        module.PRESETS[preset].config for module in (composition, detection, recipe)
    )
    assert replace(detector, prior="mcab") == config
    assert classifier == EncoderConfig(config.image_size, config.backbone)


def test_the_three_stages_run_in_a_chain(real_data, tmp_path, capsys):
    def run(stage, data, *flags):
        shared = [stage, "--data", str(data), "--device", "cpu"]
        training = [
            "--out",
            tmp_path / stage,
            "--preset",
            "small",
            "--image-size",
            32,
            "--max-steps",
            2,
            *flags,
        ]
        assert main(["train", *shared, *map(str, training)]) == 0
        weights = tmp_path / stage / "last.safetensors"
        capsys.readouterr()
        assert main(["eval", *shared, "--weights", str(weights), "--json"]) == 0
        return weights, json.loads(capsys.readouterr().out)

    classifier, accuracy = run("composition", make_kupcp(tmp_path / "kupcp"))
    detector, precision = run("detection", real_data / "coco", "--layers", 2)
    flags = ["--classifier-weights", classifier, "--detector-weights", detector, "--layers", 2, "--flips"]
    weights, crops = run("aescrop", real_data / "GAIC", *flags, "--prior", "mcab-top")
    assert (accuracy["images"], accuracy["baselines"]["commonest class"]) == (6, {"accuracy": 100 * (1 / 6)})
    assert (precision["split"], 0 <= precision["ap"] <= 100) == ("val", True)
    assert (crops["dataset"], 0 <= crops["acc_1_5"] <= 100) == ("GAICv1", True)
    model = load_model(weights)
    assert torch.equal(model.classifier.classifier.head.weight, load_model(classifier).head.weight)
    assert 0 < (model.decoder.queries - load_model(detector).decoder.queries).abs().max() < 1e-3
