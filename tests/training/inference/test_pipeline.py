"""Decoding on threads, in bounded memory."""

import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import count, islice

import pytest
import torch
from PIL import Image

from fastcrop.training.inference import pipeline
from tests.training.pictures import torch_threads


@pytest.fixture(autouse=True)
def _four_threads():
    with torch_threads(4):
        yield


@pytest.mark.parametrize(("budget", "together"), [(50, 1), (250, 2), (1000, 4)])
def test_only_as_many_are_decoded_at_once_as_fit(budget, together, monkeypatch):
    monkeypatch.setattr(pipeline, "PIXELS_AT_ONCE", budget)
    barrier, held = threading.Barrier(together, timeout=30), []

    def work(source, number):
        barrier.wait()
        held.append(pipeline._budget._held)
        barrier.wait()
        return number

    results = pipeline.map_photos(work, ((Image.new("L", (10, 10)), number) for number in range(8)))
    assert [number for _, number in results] == list(range(8))
    assert max(held) == 100 * together


def test_batches_side_by_side_have_one_thread_each_and_leave_torchs_count_alone():
    photos = [Image.new("L", (width, 1)) for width in range(1, 20)]
    results = pipeline.predict_photos(
        photos,
        lambda photo: photo.width,
        lambda batch: [(width, torch.get_num_threads()) for width in batch],
        2,
        side_by_side=True,
    )
    assert [result for _, result in results] == [(width, 1) for width in range(1, 20)]
    with ThreadPoolExecutor() as pool:
        assert torch.get_num_threads() == pool.submit(torch.get_num_threads).result() == 4


def test_only_a_few_are_read_ahead_of_the_model():
    numbers = count()
    endless = (Image.new("L", (1, 1)) for _ in numbers)
    results = pipeline.predict_photos(endless, id, lambda batch: [len(batch)] * len(batch), 3)
    assert [size for _, size in islice(results, 4)] == [3] * 4
    assert next(numbers) < 20
