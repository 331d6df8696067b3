"""The anchored AesCrop, and its two ways of learning: from the raters alone, and from teachers."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from fastcrop.cli import main
from fastcrop.training import Cropper, create_model, load_model
from fastcrop.training.aescrop import distillation, recipe
from fastcrop.training.aescrop.distortion import distorted
from fastcrop.training.aescrop.subjects import grown_to_hold, keep_map
from fastcrop.training.crops.candidates import BoxSelector, grid_boxes
from fastcrop.training.crops.teacher.faces import FaceDetector
from fastcrop.training.data.best_crops import list_fcdb
from fastcrop.training.data.boxes import iou
from tests.training.runs import records, start
from tests.training.samples import make_gaic
from tests.training.teacher_samples import (
    TEACHER,
    TINY_ANCHORED,
    make_gaic_and_teacher,
    use_colour_encoders,
    use_red_detector,
)

SIZES = torch.tensor([[4, 3], [3, 4]])


def anchored(**options):
    """With a decoder that does something: a new one changes no score."""
    torch.manual_seed(0)
    model = create_model("aescrop_anchored", **TINY_ANCHORED | options).eval()
    for parameter in model.layers.parameters():
        torch.nn.init.normal_(parameter, std=0.2)
    return model


def with_red_square(x, y, seed=0):
    pixels = np.random.default_rng(seed).integers(60, 140, (48, 60, 3), dtype=np.uint8)
    pixels[y : y + 12, x : x + 12] = 255, 0, 0
    return Image.fromarray(pixels)


@pytest.fixture
def teachers(monkeypatch, tmp_path):
    use_colour_encoders(monkeypatch)
    use_red_detector(monkeypatch)
    make_gaic_and_teacher(tmp_path)
    monkeypatch.setenv("FASTCROP_CACHE", str(tmp_path / "cache"))
    return {"teacher_weights": tmp_path / TEACHER, "face_detector": tmp_path / TEACHER}


def test_a_boxs_score_does_not_depend_on_the_other_boxes():
    model, images, corners = anchored(), torch.randn(2, 3, 24, 24), grid_boxes(1).expand(2, -1, -1)
    scores, _ = model.score(images, SIZES, corners)
    torch.testing.assert_close(model.score(images[1:], SIZES[1:], corners[1:, 5:7])[0], scores[1:, 5:7])


@pytest.mark.parametrize(("prior", "sees_the_rest"), [("learnt", False), ("none", True)])
def test_attention_sees_only_what_the_prior_allows(prior, sees_the_rest):
    model, corners = anchored(prior=prior), grid_boxes(1).expand(2, -1, -1)
    encoding = model.encode(torch.randn(2, 3, 24, 24))
    one_cell = torch.eye(9)[0].view(1, 3, 3).expand(2, -1, -1)
    others_changed = encoding.features + 1 - one_cell[..., None]
    before, after = (
        model.decode(encoding._replace(features=features, importance=one_cell), SIZES, corners)
        for features in (encoding.features, others_changed)
    )
    assert torch.allclose(before, after) != sees_the_rest


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_a_distilled_map_is_finer_than_the_memory_at_any_size_and_dtype(dtype):
    model, images = anchored(distilled=True), torch.randn(2, 3, 20, 33)
    expected = model(images, SIZES)
    assert expected.importance.shape == (2, 5, 9)
    torch.testing.assert_close(expected.importance.sum((1, 2)), torch.ones(2))
    actual = model.to(dtype)(images.to(dtype), SIZES)
    torch.testing.assert_close(actual.importance, expected.importance, atol=0.01, rtol=0, check_dtype=False)


def test_a_face_outweighs_the_subject_only_if_it_is_likely():
    logits = torch.full((2, 1, 4, 2), -30.0)
    logits[:, 0, 0, 0], logits[:, 0, 3, 1] = 0, torch.tensor([5, -5])
    sure, unlikely = keep_map(logits)[:, 0]
    assert sure[3] > 0.75
    assert unlikely[0] > 0.9


def test_a_box_grows_to_hold_a_face_at_the_edge_and_may_become_the_frame():
    logits = torch.full((3, 10, 10, 2), -30.0)
    logits[:2, 5, 5, 0], logits[1, 1, 7, 1] = 0, 5  # a subject; with a face; nothing that stands out
    grown = grown_to_hold(
        torch.tensor([0.2, 0.2, 0.8, 0.8]).expand(3, 1, 4), logits, torch.randn(3, 3, 40, 40)
    )
    expected = torch.tensor([[0.2, 0.2, 0.8, 0.8], [0.2, 0, 0.9, 0.8], [0, 0, 1, 1]])
    torch.testing.assert_close(grown[:, 0], expected)


def test_a_box_grows_to_hold_a_product_on_a_backdrop_but_not_a_bordered_photograph():
    logits = torch.full((2, 10, 10, 2), -30.0)
    logits[:, 5, 5, 0] = 0
    images = 2 + 0.03 * torch.randn(2, 3, 80, 80)
    images[0, 1, 2:50, 30:79] = images[1, 1, 4:76, 4:76] = 0
    grown = grown_to_hold(torch.tensor([0.2, 0.2, 0.8, 0.8]).expand(2, 1, 4), logits, images)
    torch.testing.assert_close(grown[:, 0], torch.tensor([[0.2, 0, 1, 0.8], [0.2, 0.2, 0.8, 0.8]]))


def test_greed_prefers_the_best_candidate_to_a_cluster_of_good_ones():
    candidates = grid_boxes(1)
    scores = 2.0 * (iou(candidates, candidates[3]) > 0.85)
    scores[-1] = 2.3
    safe, greedy = (BoxSelector(0.35, greed)(scores[None])[0][0, 0] for greed in (0, 2))
    assert iou(safe, candidates[-1]) < 0.9 <= iou(greedy, candidates[-1])


def test_face_cover_marks_tiny_faces_and_ignores_doubtful_ones():
    faces = torch.tensor([[[0, 0, 0.5, 0.25, 0.9], [0.87, 0.87, 0.88, 0.88, 0.9], [0.5, 0, 1, 0.5, 0.6]]])
    expected = torch.zeros(1, 4, 4)
    expected[0, 0, :2], expected[0, 3, 3] = 1, (4 * 0.05) ** 2
    torch.testing.assert_close(distillation.face_cover(faces, 4), expected)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("aescrop_anchored", {"prior": "mcab"}, "prior must be one of learnt, none"),
        ("aescrop_anchored", {"anchored": False, "prior": "none"}, "anchored must be true"),
        ("aescrop_anchored", {"distilled": True, "backbone": {"depths": (1,)}}, "two stages"),
        ("aescrop", {"anchored": True, "prior": "none"}, "anchored must be false"),
    ],
)
def test_misuse_is_named(name, options, message):
    with pytest.raises(ValueError, match=message):
        create_model(name, **options)


def test_distortion_moves_boxes_with_what_they_hold():
    images, corners = torch.zeros(8, 3, 96, 96), torch.tensor([24, 36, 60, 48]).expand(8, 1, 4) / 96
    images[..., 36:48, 24:60] = 1
    random = torch.cat([torch.full((8, 12), 0.5), torch.rand(8, 4)], dim=1)  # the colours stay
    images, moved = distorted(images, corners, random)
    assert (moved - corners).abs().amax(2).min() > 0.005
    shares, places = images[:, 0] / images[:, 0].sum((1, 2), keepdim=True), (torch.arange(96) + 0.5) / 96
    centres = torch.stack([shares.sum(1) @ places, shares.sum(2) @ places], dim=1)
    torch.testing.assert_close((moved[:, 0, :2] + moved[:, 0, 2:]) / 2, centres, atol=2e-3, rtol=0)
    areas = (moved[:, 0, 2:] - moved[:, 0, :2]).prod(1)
    torch.testing.assert_close(areas, images[:, 0].mean((1, 2)), atol=0, rtol=0.02)


def test_the_starter_learns_from_raters_alone_what_to_keep(tmp_path):
    """The raters like the crops that hold the red square, whichever side it is on."""
    root = make_gaic(tmp_path, train=8, val=2)
    for index, path in enumerate(sorted(root.glob("images/*/*.jpg"))):
        x = 46 * (index % 2) + 1
        with_red_square(x, 18, index).save(path)
        lines = [
            f"0 {left} 48 {left + 44} {5 - abs(left - 16 * (index % 2)) / 4}\n" for left in range(0, 17, 4)
        ]
        (root / "annotations" / path.parent.name / f"{path.stem}.txt").write_text("".join(lines))
    config, schedule = recipe.PRESETS["starter"]
    schedule = replace(schedule, epochs=25, warmup_steps=0, validate_every=25)
    start(recipe.CropRecipe(root, replace(config, **TINY_ANCHORED)), tmp_path / "run", schedule).run()
    assert records(tmp_path / "run", "validation")[-1]["validation"]["rater_score"] >= 4
    cropper = Cropper(tmp_path / "run/last.safetensors")
    assert cropper(with_red_square(1, 18), aspect="1:2").crops[0].box[0] <= 1
    assert cropper(with_red_square(47, 18), aspect="1:2").crops[0].box[2] >= 59


def test_a_distilled_model_learns_to_keep_the_detectors_faces(teachers, tmp_path):
    for index, path in enumerate(sorted(tmp_path.glob("images/train/*.jpg"))):
        with_red_square(4 + 10 * index, 30 - 6 * index, index).save(path, quality=95, subsampling=0)
    config, schedule = distillation.PRESETS["packaged"]
    schedule = replace(
        schedule, epochs=40, warmup_steps=0, validate_every=40, average_decay=0, learning_rate=0.01
    )
    learning = distillation.DistillationRecipe(tmp_path, replace(config, **TINY_ANCHORED), **teachers)
    assert len(learning.load("train")) == 2 * 5
    start(learning, tmp_path / "run", schedule).run()
    cropper = Cropper(tmp_path / "run/last.safetensors")
    for x, y in (2, 34), (45, 3):
        left, _, right, _ = cropper(with_red_square(x, y), aspect="1:2").crops[0].box
        _, top, _, bottom = cropper(with_red_square(x, y), aspect="3:1").crops[0].box
        assert left <= x <= right - 12
        assert top <= y <= bottom - 12
    scorers = (load_model(tmp_path / name).scorer.state_dict() for name in (TEACHER, "run/last.safetensors"))
    torch.testing.assert_close(*scorers, rtol=0, atol=0)


def test_of_fcdb_only_the_training_part_is_learnt_from_and_without_ratings(teachers, tmp_path):
    (fcdb := tmp_path / "FCDB").joinpath("data").mkdir(parents=True)
    for name, numbers in {"training": range(4), "testing": range(4, 6)}.items():
        entries = [{"url": f"http://host/{number}.jpg", "crop": [0, 0, 9, 9]} for number in numbers]
        (fcdb / f"cropping_{name}_set.json").write_text(json.dumps(entries))
        for number in numbers:
            Image.new("RGB", (30, 20), (0, 40 * number, 0)).save(fcdb / f"data/{number}.jpg")
    config = replace(distillation.PRESETS["packaged"].config, **TINY_ANCHORED)
    data = distillation.DistillationRecipe(tmp_path, config, **teachers, fcdb=fcdb).load("train")
    unrated = {name for name, rated in zip(data.names, data.labels["rated"], strict=True) if not rated}
    (held_out,) = list_fcdb(fcdb, "val")
    assert unrated == {f"{number}.jpg" for number in range(4)} - {held_out.photo.name}


def test_distilling_needs_a_face_detector(teachers, tmp_path, capsys):
    command = ["train", "distilled", "--data", str(tmp_path), "--out", str(tmp_path / "out")]
    assert main([*command, "--teacher-weights", str(teachers["teacher_weights"])]) == 1
    assert "--face-detector" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_a_file_that_is_no_detector_is_named(tmp_path):
    (tmp_path / "page.onnx").write_text("<html>")
    with pytest.raises(ValueError, match=r"page\.onnx cannot be read"):
        FaceDetector(tmp_path / "page.onnx")
