import pytest
import torch

from fastcrop.training.crops.metrics import accuracies, constant_box_accuracies
from fastcrop.training.data.gaic import list_split, read_crops
from fastcrop.training.data.targets import pad_targets
from fastcrop.training.photos import read_photo


def strip(index, height=1.0):
    return [index / 12, 0, (index + 1) / 12, height]


def test_accuracy_counts_hits_among_exactly_the_top_n():
    scores = [1, 5, 5, 5, 5, 4, 4, 3, 3, 3, 2, 1]  # strips 5 and 6 tie for fifth place
    rows = torch.tensor([[*strip(index), score] for index, score in enumerate(scores)])
    first = [strip(5, 0.91), strip(6), strip(5), strip(1, 0.89), strip(1)]
    second = [strip(0), strip(11), strip(10), strip(2), strip(1)]
    figures = accuracies(torch.tensor([first, second]), pad_targets([rows, rows]))
    expected = {"acc_1_5": 50, "acc_2_5": 25, "acc_3_5": 200 / 6, "acc_4_5": 37.5}
    expected |= {"acc_1_10": 50, "acc_2_10": 50, "acc_3_10": 400 / 6, "acc_4_10": 62.5}
    values = list(expected.values())
    means = {
        "acc_mean_5": sum(values[:4]) / 4,
        "acc_mean_10": sum(values[4:]) / 4,
        "acc_mean": sum(values) / 8,
        "rater_score": (4 + 1) / 2,
    }
    assert figures == pytest.approx(expected | means)
    assert accuracies(torch.tensor([first]), pad_targets([rows]), "all")["acc_4_5"] == 75


def test_constant_box_on_real_labels(real_data):
    examples = list_split(real_data / "GAIC", "test")
    known = {200: (49.5, 75.0), 25: (36.0, 84.0)}  # GAICv1's test split, and our sample of it
    if len(examples) not in known:
        pytest.skip("needs GAICv1's test split in FASTCROP_TEST_DATA")
    targets = pad_targets([read_crops(labels, *read_photo(photo).size) for photo, labels in examples])
    figures = constant_box_accuracies(targets)
    assert (figures["acc_1_5"], figures["acc_1_10"]) == pytest.approx(known[len(examples)])
