"""From a model's boxes to distinct crops of the required shape."""

from itertools import combinations

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fastcrop.training.data.boxes import iou
from fastcrop.training.inference.choosing import MAX_OVERLAP, choose_crops
from fastcrop.training.inference.request import Request

WHOLE, CERTAIN = torch.tensor([[0.0, 0, 1, 1]]), torch.ones(1)


def test_near_duplicates_give_way_to_the_next_distinct_box():
    corners = torch.tensor([[0, 0, 0.8, 0.8], [0, 0, 0.8, 0.75], [0.4, 0.5, 1, 1]])
    crops = choose_crops(corners, torch.tensor([0.75, 0.5, 0.25]), (200, 100), top=2)
    assert crops == [((0, 0, 160, 80), 0.75), ((80, 50, 200, 100), 0.25)]


@pytest.mark.parametrize("aspect", [None, 0.25, 2])
def test_one_box_is_enough_for_ten_crops(aspect):
    assert len(choose_crops(WHOLE, CERTAIN, (400, 300), top=10, aspect=aspect)) == 10


def test_a_box_with_no_chance_is_used_only_if_all_are_so():
    corners = torch.tensor([[0, 0, 0.5, 1], [0.5, 0, 1, 1]])
    crops = choose_crops(corners, torch.tensor([0.5, 0]), (400, 100), top=3)
    assert [box[2] <= 200 and score > 0 for box, score in crops] == [True] * 3
    assert len(choose_crops(corners, torch.zeros(2), (400, 100), top=3)) == 3


def test_a_single_pixel_has_one_crop():
    assert [crop.box for crop in choose_crops(WHOLE, CERTAIN, (1, 1), top=5, aspect=0.25)] == [(0, 0, 1, 1)]


@pytest.mark.parametrize("blank", [None, torch.zeros(4, 4), torch.ones(4, 4)])
def test_without_a_preference_the_window_is_centred(blank):
    (crop,) = choose_crops(WHOLE, CERTAIN, (400, 100), top=1, aspect=1, weights=blank)
    assert crop == ((150, 0, 250, 100), pytest.approx(0.25))


@pytest.mark.parametrize("upright", [False, True])
def test_the_window_slides_to_the_weight_inside_its_box(upright):
    weights = torch.zeros(10, 40)
    weights[:, 24], weights[:, 38] = 1, 5  # the heavier column is outside the box
    corners, size = torch.tensor([[0, 0, 0.8, 1]]), (400, 100)
    if upright:
        weights, corners, size = weights.T, corners[:, [1, 0, 3, 2]], size[::-1]
    (crop,) = choose_crops(corners, CERTAIN, size, top=1, aspect=1, weights=weights)
    start, end = crop.box[upright::2]
    assert start + 20 <= 240 < 250 <= end - 20


def test_a_box_of_the_right_shape_beats_a_slightly_better_one_that_must_be_cut():
    corners = torch.tensor([[0, 0, 0.5, 1], [0.75, 0, 1, 1]])
    (crop,) = choose_crops(corners, torch.tensor([0.9, 0.75]), (400, 100), top=1, aspect=1)
    assert crop == ((300, 0, 400, 100), pytest.approx(0.75))


@settings(max_examples=60)
@given(
    size=st.tuples(*2 * [st.integers(1, 9) | st.integers(1, 50_000)]),
    aspect=st.none() | st.floats(1 / 20, 20) | st.sampled_from([1e-300, 1, 1e300]),
    seed=st.integers(0, 1000),
)
def test_crops_are_inside_distinct_ranked_and_of_the_shape(size, aspect, seed):
    torch.manual_seed(seed)
    corners = (1.4 * torch.rand(6, 2, 2) - 0.2).clamp(0, 1).sort(1).values.flatten(1)  # some are empty
    crops = choose_crops(corners, torch.rand(6), size, top=8, aspect=aspect, weights=torch.rand(5, 7))
    scores = [crop.score for crop in crops]
    assert scores == sorted(scores, reverse=True)
    assert 0 <= scores[-1] <= scores[0] <= 1
    for a, b in combinations(crops, 2):
        assert iou(torch.tensor(a.box).double(), torch.tensor(b.box).double()) <= MAX_OVERLAP
    for (left, top, right, bottom), _ in crops:
        assert 0 <= left < right <= size[0]
        assert 0 <= top < bottom <= size[1]
        if aspect and min(width := right - left, height := bottom - top) > 1:
            assert min(abs(width - height * aspect), abs(height - width / aspect)) <= 0.5


@pytest.mark.parametrize("aspect", ["16:9", "16/9", " 16 x 9", (16, 9), 16 / 9, "3.2:1.8"])
def test_ways_to_write_an_aspect(aspect):
    assert Request.parse(1, aspect, None).aspect == pytest.approx(16 / 9)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("top", top) for top in (0, 101, 1.5)),
        *(("aspect", aspect) for aspect in ("", "wide", "1:0", "-1:-1", "nan:1", "inf", "1:2:3", 0)),
        *(("size", size) for size in ("100", "0x5", "1.5x2", "infx1", "70000x1", "60000x60000", (1, 2, 3))),
    ],
)
def test_a_bad_request_names_its_argument(name, value):
    with pytest.raises(ValueError, match=f"^{name} "):
        Request.parse(**{"top": 1, "aspect": None, "size": None} | {name: value})


def test_an_aspect_must_agree_with_the_size():
    assert Request.parse(1, "16:9", "1366X768").size == (1366, 768)
    with pytest.raises(ValueError, match="only one"):
        Request.parse(1, "4:3", "100x100")
