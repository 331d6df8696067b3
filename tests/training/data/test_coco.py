import json

import pytest
import torch

from fastcrop.training.aescrop.detection import DetectionRecipe
from fastcrop.training.aescrop.network import AesCropConfig
from fastcrop.training.data import coco
from tests.training.aescrop_samples import make_coco
from tests.training.samples import TINY_AESCROP

BOX = {"bbox": [6, 12, 30, 24], "category_id": 90}
CROWD = {"bbox": [40, 0, 20, 48], "category_id": 90, "iscrowd": 1}


def recipe(root, **paths):
    return DetectionRecipe(root, AesCropConfig(**TINY_AESCROP | {"prior": "none"}), **paths)


def test_crowds_are_dropped_and_the_rest_clipped(tmp_path):
    overshooting, outside = {"bbox": [-6, 24, 36, 99], "category_id": 1}, BOX | {"bbox": [60, 0, 5, 5]}
    boxes = [[CROWD, BOX, outside, overshooting], [], [CROWD]]
    make_coco(tmp_path / "val2017", tmp_path / "instances_val2017.json", boxes)
    labels = recipe(tmp_path).load("val").labels
    assert labels["valid"].tolist() == [[True, True], [False, False], [False, False]]
    assert labels["classes"][0].tolist() == [90, 1]
    torch.testing.assert_close(labels["corners"][0], torch.tensor([[0.1, 0.25, 0.6, 0.75], [0, 0.5, 0.5, 1]]))


def test_boxes_without_area_are_counted_and_the_first_is_named(tmp_path):
    negative, outside = BOX | {"bbox": [30, 20, -9, -9]}, BOX | {"bbox": [60, 0, 5, 5]}
    make_coco(
        tmp_path / "train2017", tmp_path / "instances_train2017.json", [[BOX, negative], [outside, BOX]]
    )
    (note,) = (note for note in recipe(tmp_path).notes() if "no area" in note)
    assert "leaves out: 2 in" in note
    assert "annotations[1], whose left, top, width and height are [30, 20, -9, -9]" in note


def test_minitrain_is_preferred_and_validation_is_never_trained_on(tmp_path):
    make_coco(tmp_path / "images/train2017", tmp_path / "annotations/instances_train2017.json", [[BOX]] * 5)
    make_coco(tmp_path / "images/train2017", tmp_path / "instances_minitrain2017.json", [[BOX]] * 3)
    train, val = (recipe(tmp_path).load(split).names for split in ("train", "val"))
    assert sorted([*train, *val]) == ["0.jpg", "1.jpg", "2.jpg"]
    make_coco(tmp_path / "elsewhere", tmp_path / "v.json", [[BOX]] * 2)
    given = recipe(tmp_path, val_annotations=tmp_path / "v.json", val_images=tmp_path / "elsewhere")
    assert [len(given.load(split)) for split in ("train", "val")] == [3, 2]


def test_missing_parts_name_their_flags(tmp_path):
    with pytest.raises(FileNotFoundError, match="--annotations FILE"):
        recipe(tmp_path).load("train")
    make_coco(tmp_path / "photos", tmp_path / "a.json", [[BOX]] * 2)
    with pytest.raises(FileNotFoundError, match="--images DIR"):
        recipe(tmp_path, annotations=tmp_path / "a.json").load("train")
    with pytest.raises(FileNotFoundError, match=r"\.jpg is missing \(1 of this split's 1"):
        recipe(tmp_path, annotations=tmp_path / "a.json", images=tmp_path).load("train")
    with pytest.raises(ValueError, match="--val-annotations FILE"):
        recipe(tmp_path, val_images=tmp_path).load("val")


@pytest.mark.parametrize(
    ("key", "change", "fault"),
    [
        ("images", {"id": 10}, r'images\[1\]: expected an "id" that no other'),
        ("images", {"width": "60"}, r'images\[1\]: expected a "width"'),
        ("images", {"width": 48, "height": 60}, r"1\.jpg has a width and height of \(60, 48\)"),
        ("annotations", {"image_id": 7}, r'annotations\[1\]: expected the "image_id"'),
        ("annotations", {"category_id": 91}, "from 0 to 90"),
        ("annotations", {"bbox": [0, 0, float("nan"), 1]}, "four numbers"),
        ("annotations", {"iscrowd": "no"}, "0 or 1"),
    ],
)
def test_faulty_entry_is_named(tmp_path, key, change, fault):
    make_coco(tmp_path / "val2017", file := tmp_path / "instances_val2017.json", [[BOX]] * 2)
    contents = json.loads(file.read_text())
    contents[key][1] |= change
    file.write_text(json.dumps(contents))
    with pytest.raises(ValueError, match=fault):
        recipe(tmp_path).load("val")


def test_average_precision_by_hand(tmp_path):
    make_coco(tmp_path, tmp_path / "a.json", [[BOX, CROWD]])
    in_crowd, near = [0.7, 0.1, 0.9, 0.5], [0.1, 0.25, 0.6, 0.25 + 0.5 * 0.72]
    found = torch.tensor([[in_crowd, near]]), torch.tensor([[0.9, 0.8]]), torch.tensor([[90, 90]])
    figures = coco.average_precisions(coco.read_examples(tmp_path / "a.json"), *found)
    # An IoU of 0.72 passes five of the ten thresholds, and a box inside a crowd is not held against it.
    assert figures == pytest.approx({"ap": 50, "ap_50": 100, "ap_75": 0, "ap_small": 50})
