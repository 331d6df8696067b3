"""What the items share: the device, and the tiny shapes that replace theirs in a rehearsal."""

import os
from collections.abc import Callable
from typing import Any

import pytest
import torch

from fastcrop.bench.harness.case import Settings
from fastcrop.bench.operators import Shape

Recorder = Callable[[str, Any], None]

REHEARSING = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = torch.device("cpu" if REHEARSING else "cuda")
SETTINGS = Settings(DEVICE, torch.float32 if REHEARSING else torch.bfloat16, quick=REHEARSING)

_TINY_SHAPES = {
    "ss2d": (1, 1, 2, 5, 2, 1),
    "selective_scan": (1, 3, 70, 1, 1),
    "biased_attention": (1, 1, 3, 5),
    "norm": (3, 5),
    "depthwise_conv": (1, 2, 3, 5),
    "causal_conv1d": (1, 3, 5),
    "assign": (1, 3, 2),
}


def each_call(calls: list[tuple[str, Shape]]) -> pytest.MarkDecorator:
    if REHEARSING:
        calls = list({operator: _TINY_SHAPES[operator] for operator, _ in calls}.items())
    names = [f"{operator}-{'x'.join(map(str, shape))}" for operator, shape in calls]
    return pytest.mark.parametrize(("operator", "shape"), calls, ids=names)
