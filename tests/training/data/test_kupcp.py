import pytest

from fastcrop.training.data.kupcp import list_split
from tests.training.aescrop_samples import flag_row, make_kupcp


def classes(root, split="test"):
    examples = list_split(root, split)
    return {int(photo.stem): [i for i, flag in enumerate(flags) if flag] for photo, flags in examples}


def read(root, numbers, lines):
    """A line is a class, or None for an empty one."""
    (root / "test_img").mkdir()
    for number in numbers:
        (root / f"test_img/{number:04}.jpg").touch()
    (root / "test_label.txt").write_text("\n".join("" if c is None else flag_row(c) for c in lines))
    return {number: only for number, (only,) in classes(root).items()}


@pytest.mark.parametrize(
    "change",
    [
        lambda text: text,
        lambda text: "\ufeff" + text.replace("\n", " \r\n"),
        lambda text: text.replace(" ", ",") + ",,,,,,,,\n",
        lambda text: text.replace(" ", "\t").replace("\n", "\r\r\n"),
    ],
)
def test_a_gap_shifts_no_label_however_the_file_is_saved(tmp_path, change):
    labels = make_kupcp(tmp_path, rows=6) / "test_label.txt"
    labels.write_bytes(change(labels.read_text()).encode())
    assert classes(tmp_path) == {1: [0], 4: [3], 5: [4, 8], 6: [5]}


@pytest.mark.parametrize(
    ("numbers", "lines", "expected"),
    [
        ([1, 3], [5, None, 7], {1: 5, 3: 7}),  # it holds a missing image's place
        ([1, 2, 3], [5, None, 7], {1: 5, 3: 7}),  # it gives an image no class
        ([1, 2, 3], [None, 5, 6, None, 7, None], {1: 5, 2: 6, 3: 7}),  # mere spacing
        ([1, 2], [5, 6, 7], {1: 5, 2: 6}),  # the last image is missing
    ],
)
def test_the_last_images_number_says_what_an_empty_line_means(tmp_path, numbers, lines, expected):
    assert read(tmp_path, numbers, lines) == expected


@pytest.mark.parametrize(
    ("numbers", "lines", "fault"),
    [
        ([1, 2, 3], [4, None, 5, 6, 7], "line 2: this empty line may or may not stand for image 2"),
        ([1, 3], [5, None, 6, 7], "line 2: this empty line"),
        ([1, 3], [5, 7, None], "has 2 rows, and there is an image numbered 3"),
        ([0, 1], [5, 6], r"0000\.jpg: an image's name must be the number of its row"),
        ([1], [9], "gives no class to any image"),
    ],
)
def test_rows_that_may_be_shifted_are_refused(tmp_path, numbers, lines, fault):
    with pytest.raises(ValueError, match=fault):
        read(tmp_path, numbers, lines)


@pytest.mark.parametrize("line", ["1 0 0", "0001.jpg " + flag_row(1), flag_row(1).replace("1", "2")])
def test_faulty_line_is_named(tmp_path, line):
    (make_kupcp(tmp_path) / "test_label.txt").write_text(f"{flag_row(0)}\n{line}")
    with pytest.raises(ValueError, match=r"test_label\.txt, line 2: expected nine flags"):
        classes(tmp_path)


def test_two_files_of_one_number_are_refused(tmp_path):
    (make_kupcp(tmp_path) / "test_img/1.png").touch()
    with pytest.raises(ValueError, match="have the same number"):
        classes(tmp_path)


def test_validation_is_held_out_of_training(tmp_path):
    train, val, whole = (classes(make_kupcp(tmp_path, 22), split) for split in ("train", "val", "test"))
    assert (len(train), len(val)) == (18, 2)
    assert train | val == whole
