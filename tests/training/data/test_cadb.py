import json
import math

import pytest
import torch

from fastcrop.training.data import cadb
from fastcrop.training.sampnet.loss import earth_movers_distance, score_losses
from fastcrop.training.sampnet.metrics import constant_metrics, score_metrics
from fastcrop.training.sampnet.network import Assessment
from tests.training.sampnet_samples import make_cadb


@pytest.fixture
def root(tmp_path):
    return make_cadb(tmp_path / "CADB", train=20)


def read_all(root):
    names = cadb.list_split(root, "train")
    return cadb.image_paths(root, names), cadb.read_labels(root, names, attributes=True, weights=True)


def change(path, **entries):
    path.write_text(json.dumps(json.loads(path.read_text()) | entries))


def test_validation_comes_from_the_training_images_in_any_order(root):
    given = json.loads((root / "split.json").read_text())
    train, val, test = (cadb.list_split(root, split) for split in ("train", "val", "test"))
    assert (len(val), sorted(train + val), test) == (2, sorted(given["train"]), given["test"])
    change(root / "split.json", train=given["train"][::-1])
    assert cadb.list_split(root, "val") == val
    change(root / "split.json", train=["1.jpg"], val=["2.jpg"])
    assert [cadb.list_split(root, split) for split in ("train", "val")] == [["1.jpg"], ["2.jpg"]]


def test_labels_are_read_by_name(root):
    keys = ["Repetition", "Symmetry", "Object", "DoF", "BalacingElements", "RuleOfThirds"]
    change(root / cadb.ATTRIBUTES_FILE, **{"2.jpg": {key: index / 8 for index, key in enumerate(keys)}})
    change(root / cadb.WEIGHTS_FILE, **{"2.jpg": 0.25})
    labels = cadb.read_labels(root, ["2.jpg", "1.jpg"], attributes=True, weights=True)
    assert labels.distributions[0].tolist() == pytest.approx([0, 0.6, 0.4, 0, 0])
    assert labels.means.tolist() == pytest.approx([2.4, 1.4])
    assert (8 * labels.attributes[0]).tolist() == [5, 4, 3, 2, 1, 0]
    assert labels.weights[0] == 0.25


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows_read_the_same(root, encoding):
    expected = read_all(root)[1]
    for path in root.glob("*.json"):
        path.write_text(json.dumps(json.loads(path.read_text()), indent=1), encoding, newline="\r\n")
    torch.testing.assert_close(read_all(root)[1], expected)


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("split.json", "lists the images"),
        ("composition_scores.json", "ratings"),
        ("composition_attributes.json", "--no-attributes"),
        ("emdloss_weight.json", "beta = 1.*--no-weighted-emd"),
        ("images/3.jpg", "1 of"),
    ],
)
def test_a_missing_file_is_named(root, name, advice):
    (root / name).unlink()
    with pytest.raises(FileNotFoundError, match=f"{name} is missing.*{advice}"):
        read_all(root)


@pytest.mark.parametrize(
    ("name", "entries", "message"),
    [
        (cadb.SPLIT_FILE, {"test": ["3.jpg"]}, "'3.jpg' is listed 2 times"),
        (cadb.SPLIT_FILE, {"test": []}, 'under "test"'),
        (cadb.SPLIT_FILE, {"test": ["../3.jpg"]}, "name of a file in images/"),
        (cadb.SPLIT_FILE, {"train": ["3.jpg"]}, "two photographs or more"),
        (cadb.SCORES_FILE, {"3.jpg": {"dist": [1, 1, 1, 1, 1], "mean": 3}}, "'3.jpg'.*add up to 1"),
        (cadb.SCORES_FILE, {"3.jpg": {"dist": [1, 0, 0, 0, 0], "mean": "1,0"}}, "'3.jpg'.*mean"),
        (cadb.ATTRIBUTES_FILE, {"3.jpg": {"RuleOfThirds": 0}}, "'3.jpg'.*BalacingElements"),
        (cadb.WEIGHTS_FILE, {"3.jpg": math.nan}, "'3.jpg'.*got nan"),
    ],
)
def test_a_bad_entry_is_named(root, name, entries, message):
    change(root / name, **entries)
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        read_all(root)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{\n"1.jpg": 1,,}', "line 2"),
        ("[]", "object"),
        ('{"a": 1, "a": 2}', "'a' is repeated"),
        ("{}", "no entry"),
    ],
)
def test_a_bad_file_is_named(root, text, message):
    (root / cadb.WEIGHTS_FILE).write_text(text)
    with pytest.raises(ValueError, match=f"{cadb.WEIGHTS_FILE}.*{message}"):
        read_all(root)


def test_the_constant_prediction_on_the_real_labels(real_data):
    root = real_data / "CADB_Dataset"
    if not root.is_dir():
        pytest.skip(f"needs CADB's {cadb.SCORES_FILE} in {root}")
    labels = cadb.read_labels(root, list(json.loads((root / cadb.SCORES_FILE).read_text())))
    figures = constant_metrics(labels, labels)
    assert len(labels.means) == 9497
    assert [round(figures[name], 3) for name in ("mse", "emd_1", "emd", "srcc")] == [0.353, 0.116, 0.176, 0]


def test_metrics_of_a_worked_example():
    certain, means = torch.eye(5), torch.tensor([1, 2.6, 2.6, 5])
    labels = cadb.Labels(certain[[0, 1, 2, 4]], means, torch.zeros(4, 6), torch.ones(4))
    expected = {
        "mse": (0.6**2 + 1.4**2 + 2**2) / 4,
        "emd": (math.sqrt(1 / 5) + math.sqrt(2 / 5)) / 4,
        "emd_1": (1 / 5 + 2 / 5) / 4,
        "srcc": 3 / math.sqrt(5 * 4.5),  # ranks 1, 2, 4, 3 against 1, 2.5, 2.5, 4
        "lcc": 3.6 / math.sqrt(5 * 8.16),
        "accuracy": 75,
    }
    assert score_metrics(certain[[0, 1, 3, 2]], labels) == pytest.approx(expected, rel=1e-5)


def test_losses_of_a_worked_example():
    true = torch.tensor([[0.5, 0, 0, 0, 0, 1], [1, 0, 0, 0, 0, 0]])
    labels = cadb.Labels(torch.eye(5)[[0, 0]], torch.ones(2), true, torch.tensor([3, 7]))
    losses = score_losses(Assessment(None, torch.full((2, 6), 2.0), torch.eye(5)[[4, 0]]), labels)
    assert losses["attributes"] == (1.5**2 + 1) / 2 + 1
    assert losses["loss"].item() == pytest.approx(3 * math.sqrt(4 / 5) / 2 + 0.1 * 2.625)


def test_a_perfect_prediction_has_a_finite_gradient():
    predicted = torch.eye(5).requires_grad_()
    earth_movers_distance(predicted, torch.eye(5)).sum().backward()
    assert predicted.grad.isfinite().all()
