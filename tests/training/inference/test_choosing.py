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
BLANK = torch.zeros(4, 4)


def choose(corners, scores, size, weights=BLANK, **request):
    return choose_crops(corners, scores, weights, size, Request.parse(**request))


def spots(*cells):
    """A map of 10 rows and 40 columns, from (row, column, weight)."""
    weights = torch.zeros(10, 40)
    for row, column, weight in cells:
        weights[row, column] = weight
    return weights


def test_near_duplicates_give_way_to_the_next_distinct_box():
    corners = torch.tensor([[0, 0, 0.8, 0.8], [0, 0, 0.8, 0.75], [0.4, 0.5, 1, 1]])
    crops = choose(corners, torch.tensor([0.75, 0.5, 0.25]), (200, 100), top=2)
    assert crops == [((0, 0, 160, 80), 0.75), ((80, 50, 200, 100), 0.25)]


@pytest.mark.parametrize("aspect", [None, 0.25, 2])
def test_one_box_is_enough_for_ten_crops(aspect):
    assert len(choose(WHOLE, CERTAIN, (400, 300), top=10, aspect=aspect)) == 10


def test_a_wide_window_spans_the_whole_width():
    left, top, right, bottom = choose(WHOLE, CERTAIN, (1000, 1000), aspect="16:9")[0].box
    assert (left, right, bottom - top) == (0, 1000, 562)


def test_a_box_with_no_chance_is_used_only_if_all_are_so():
    corners = torch.tensor([[0, 0, 0.5, 1], [0.5, 0, 1, 1]])
    crops = choose(corners, torch.tensor([0.5, 0]), (400, 100), top=2)
    assert crops[0].box == (0, 0, 200, 100)
    assert crops[1].box != (200, 0, 400, 100)
    assert len(choose(corners, torch.zeros(2), (400, 100), top=3)) == 3


def test_a_single_pixel_has_one_crop():
    assert [crop.box for crop in choose(WHOLE, CERTAIN, (1, 1), top=5, aspect=0.25)] == [(0, 0, 1, 1)]


@pytest.mark.parametrize("blank", [BLANK, torch.ones(4, 4)])
def test_without_a_preference_the_window_is_centred(blank):
    (crop,) = choose(WHOLE, CERTAIN, (400, 100), top=1, aspect=1, weights=blank)
    assert crop == ((150, 0, 250, 100), pytest.approx(0.25))


@pytest.mark.parametrize("upright", [False, True])
@pytest.mark.parametrize("column", [0, 7, 24, 39])
def test_the_largest_window_slides_to_the_weight_whatever_the_models_box(column, upright):
    weights, size = spots((0, column, 1)), (400, 100)
    if upright:
        weights, size = weights.T, size[::-1]
    (crop,) = choose(torch.tensor([[0.3, 0.3, 0.6, 0.6]]), CERTAIN, size, weights, aspect=1)
    start, end = crop.box[upright::2]
    assert (end - start, crop.box[not upright :: 2], crop.score) == (100, (0, 100), pytest.approx(1))
    assert start <= max(0, 10 * column - 20)
    assert end >= min(400, 10 * column + 30)


def test_a_group_that_only_just_fits_is_kept_whole():
    (crop,) = choose(WHOLE, CERTAIN, (400, 100), spots((5, 5, 1), (5, 9, 1), (5, 13, 1)), aspect=1)
    assert crop.box[0] <= 50 < 140 <= crop.box[2]


def test_when_not_everyone_fits_nobody_is_cut_in_half():
    weights = spots((5, 5, 2), (5, 6, 2), *((5, column, 0.5) for column in range(13, 17)))
    (crop,) = choose(WHOLE, CERTAIN, (400, 100), weights, aspect=1)
    assert crop.box[0] <= 50 < 70 <= crop.box[2] <= 130


@pytest.mark.parametrize("size", [(1600, 900), (1366, 768), (854, 480), (853, 480)])
def test_a_photograph_that_has_the_shape_comes_out_whole(size):
    corners = torch.tensor([[0.2, 0.2, 0.7, 0.7]])
    assert choose(corners, CERTAIN, size, aspect="16:9")[0] == ((0, 0, *size), pytest.approx(1))
    assert choose(corners, CERTAIN, size[::-1], aspect="9:16")[0].box == (0, 0, *size[::-1])


def test_zoom_goes_as_close_as_the_models_box_unless_that_loses_something():
    corners = torch.tensor([[0.1, 0.2, 0.6, 0.8]])
    (close,) = choose(corners, CERTAIN, (400, 100), spots((5, 12, 1)), aspect=1, zoom=True)
    assert (close.box[2] - close.box[0], close.score) == (pytest.approx(60, abs=1), pytest.approx(1))
    (wide,) = choose(corners, CERTAIN, (400, 100), spots((0, 12, 1), (9, 12, 1)), aspect=1, zoom=True)
    assert wide.box[1::2] == (0, 100)


def test_a_focus_overrules_the_map_and_a_box_to_keep_overrules_both():
    def box(**request):
        return choose(torch.tensor([[0.0, 0, 0.5, 0.5]]), CERTAIN, (400, 100), spots((5, 2, 1)), **request)[
            0
        ].box

    assert box(aspect=1, focus=(300, 10)) == (250, 0, 350, 100)
    assert box(aspect=1, focus=(400, 100)) == (300, 0, 400, 100)
    assert box(aspect=1, focus=(300, 10), keep=(180, 0, 200, 10)) == (180, 0, 280, 100)
    assert box(aspect=1, keep=(90, 0, 115, 10)) == (15, 0, 115, 100)
    assert box(focus=(250, 95)) == (150, 50, 350, 100)
    assert box(keep=(300, 10, 320, 20)) == (0, 0, 320, 50)
    with pytest.raises(ValueError, match=r"^keep 0,0,101,5 does not fit .* 100x100"):
        box(aspect=1, keep=(0, 0, 101, 5))


@settings(max_examples=60)
@given(
    size=st.tuples(*2 * [st.integers(1, 9) | st.integers(1, 50_000)]),
    aspect=st.none() | st.floats(1 / 20, 20) | st.sampled_from([1e-300, 1, 1e300]),
    zoom=st.booleans(),
    insist=st.sampled_from([None, "focus", "keep"]),
    seed=st.integers(0, 1000),
)
def test_crops_are_inside_distinct_ranked_and_of_the_shape(size, aspect, zoom, insist, seed):
    torch.manual_seed(seed)
    corners = (1.4 * torch.rand(6, 2, 2) - 0.2).clamp(0, 1).sort(1).values.flatten(1)  # some are empty
    x, y = (int(torch.randint(side, ())) for side in size)
    request = {"focus": {"focus": (x, y)}, "keep": {"keep": (x, y, x + 1, y + 1)}}.get(insist, {})
    crops = choose(corners, torch.rand(6), size, torch.rand(5, 7), top=8, aspect=aspect, zoom=zoom, **request)
    scores = [crop.score for crop in crops]
    assert scores == sorted(scores, reverse=True)
    assert 0 <= scores[-1] <= scores[0] <= 1
    for a, b in combinations(crops, 2):
        assert iou(torch.tensor(a.box).double(), torch.tensor(b.box).double()) <= MAX_OVERLAP
    for (left, top, right, bottom), _ in crops:
        assert 0 <= left < right <= size[0]
        assert 0 <= top < bottom <= size[1]
        assert insist is None or (left <= x <= right and top <= y <= bottom)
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
