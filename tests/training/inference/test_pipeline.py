"""Decoding on threads, in bounded memory."""

import threading
from itertools import count, islice

import pytest
import torch
from PIL import Image

from fastcrop.training.inference import pipeline


@pytest.fixture(autouse=True)
def _four_threads(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)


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


def test_only_a_few_are_read_ahead_of_the_model():
    numbers = count()
    endless = (Image.new("L", (1, 1)) for _ in numbers)
    results = pipeline.predict_photos(endless, id, lambda batch: [len(batch)] * len(batch), 3)
    assert [size for _, size in islice(results, 4)] == [3] * 4
    assert next(numbers) < 20
