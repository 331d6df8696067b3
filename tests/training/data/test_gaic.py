import shutil
from itertools import chain

import pytest
import torch

from fastcrop.training.aescrop.network import AesCropConfig
from fastcrop.training.aescrop.recipe import CropRecipe
from fastcrop.training.data.cache import fingerprint
from fastcrop.training.data.gaic import MAX_CROPS, list_split, read_crops
from tests.training.samples import TINY_AESCROP, make_gaic

LABELS = "  10   20   90  180 3.50 \n  10   20   90  200 -2.00 \n   0   50  101  150 0.86 \n"


def read(tmp_path, contents):
    (tmp_path / "1.txt").write_bytes(contents if isinstance(contents, bytes) else contents.encode())
    return read_crops(tmp_path / "1.txt", width=200, height=100)


def names(root, split):
    return {example.photo.stem for example in list_split(root, split)}


@pytest.mark.parametrize(
    "text",
    [
        LABELS,
        LABELS.replace("\n", "\r\n"),
        LABELS.replace("\n", "\r"),
        LABELS.replace("\n", "\n\n"),
        LABELS.replace("  ", "\t").strip(),
        LABELS.replace("10 ", "1.0e1 "),
        "\ufeff" + LABELS,
    ],
)
def test_labels_as_people_save_them(tmp_path, text):
    expected = torch.tensor([[0.1, 0.1, 0.9, 0.9, 3.5], [0.25, 0, 0.75, 1, 0.86]])
    torch.testing.assert_close(read(tmp_path, text), expected)


@pytest.mark.parametrize(
    ("line", "fault"),
    [
        ("10 20 90 180", "five numbers"),
        ("10 20 90 180 3,5", "five numbers"),
        ("y1 x1 y2 x2 MOS", "five numbers"),
        ("10 20 90 180 nan", "a score"),
        ("10 20 90 180 35", "a score"),
        ("20 10 180 90 3.5", "top left bottom right, in pixels of a photograph 200 wide and 100 high"),
        ("90 20 10 180 3.5", "top left"),
        ("0.1 0.1 0.9 0.9 3.5", "top left"),
        ("10 nan 90 180 3.5", "top left"),
    ],
)
def test_faulty_line_is_named(tmp_path, line, fault):
    with pytest.raises(ValueError, match=rf"1\.txt, line 4: expected {fault}.*{line}"):
        read(tmp_path, LABELS + line)


@pytest.mark.parametrize(
    ("contents", "fault"),
    [
        ("", "rated crops, got 0"),
        ("1 1 9 9 -2", "rated crops, got 0"),
        ("1 1 9 9 3\n" * (MAX_CROPS + 1), "rated crops, got 10,001"),
        (" " * 5_000_000, "at most 4 MiB"),
        (LABELS.encode("utf-16"), "save it as UTF-8"),
    ],
    ids=["empty", "unrated", "many", "large", "utf-16"],
)
def test_faulty_file_is_named(tmp_path, contents, fault):
    with pytest.raises(ValueError, match=rf"1\.txt: .*{fault}"):
        read(tmp_path, contents)


def test_v1_holds_validation_out_of_the_training_photographs(tmp_path):
    make_gaic(tmp_path, train=20, test=2)
    (tmp_path / "images/train/._train0.jpg").touch()
    (tmp_path / "images/train/Thumbs.db").touch()
    assert names(tmp_path, "val") == {
        "train13",
        "train17",
    }  # changing these would change what saved runs mean
    assert names(tmp_path, "train") == {f"train{index}" for index in range(20)} - names(tmp_path, "val")
    assert names(tmp_path, "test") == {"test0", "test1"}


def test_v2_uses_its_own_splits(tmp_path):
    make_gaic(tmp_path, train=1, val=1, test=1)
    for split in ("train", "val", "test"):
        files = tmp_path / f"images/{split}/{split}0.jpg", tmp_path / f"annotations/{split}/{split}0.txt"
        assert list_split(tmp_path, split) == [files]


def test_missing_parts_are_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="train is missing"):
        list_split(tmp_path, "train")
    make_gaic(tmp_path, train=1, test=3)
    with pytest.raises(ValueError, match="two photographs or more"):
        list_split(tmp_path, "train")
    (tmp_path / "annotations/test1.txt").unlink()
    with pytest.raises(FileNotFoundError, match=r"test1\.txt is missing; 1 of 3"):
        list_split(tmp_path, "test")


def test_all_faults_are_reported_together(tmp_path):
    make_gaic(tmp_path, test=3)
    photo = tmp_path / "images/test/test0.jpg"
    photo.write_bytes(photo.read_bytes()[:900])
    (tmp_path / "annotations/test2.txt").write_text("1 2 3")
    with pytest.raises(ValueError, match=r"2 of 3 .*\n.*test0\.jpg: cannot be read.*\n.*test2\.txt, line 1"):
        CropRecipe(tmp_path, AesCropConfig(**TINY_AESCROP)).load("test")


def test_batches_need_no_files_and_keep_each_photograph_with_its_labels(tmp_path):
    recipe = CropRecipe(make_gaic(tmp_path, test=3), AesCropConfig(**TINY_AESCROP))
    whole = recipe.load("test")
    for name in whole.names[:2]:
        (tmp_path / "images/test" / name).unlink()
    alone = recipe.load("test")
    shutil.rmtree(tmp_path / "images")
    batch, expected = whole.batch(torch.tensor([2, 0])), alone.batch(torch.tensor([0]))
    assert (batch["pixels"].shape, batch["saliency"].shape) == ((2, 24, 24, 3), (2, 1, 3, 3))
    for name in ("pixels", "saliency", "corners"):
        assert torch.equal(batch[name][:1], expected[name])


def test_fingerprint_follows_contents_and_not_place(tmp_path):
    a, b = (list_split(make_gaic(tmp_path / name, test=2), "test") for name in "ab")
    assert fingerprint(chain(*a)) == fingerprint(chain(*b))
    b[1].labels.write_text("1 1 9 9 3")
    assert fingerprint(chain(*a)) != fingerprint(chain(*b))
