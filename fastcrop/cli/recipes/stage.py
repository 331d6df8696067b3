"""The flags that AesCrop's three stages share."""

from argparse import ArgumentParser, BooleanOptionalAction
from pathlib import Path

PRESETS = {
    "paper": "the paper's model and schedule",
    "small": "a model that trains on a CPU, and fits the other stages' small ones",
}


def add_stage_arguments(parser: ArgumentParser, *, decoder: bool) -> None:
    add = parser.add_argument
    add("--backbone", metavar="NAME", help="a VMamba variant in place of the preset's")
    add("--backbone-weights", type=Path, metavar="FILE", help="a VMamba checkpoint (default: from scratch)")
    add("--image-size", type=int, metavar="PIXELS", help="the side that photographs are resized to")
    if decoder:
        add("--layers", type=int, metavar="N", help="the decoder's depth")
    add("--flips", action=BooleanOptionalAction, help="mirror half of the training photographs")
    add("--jitter", action=BooleanOptionalAction, help="vary their saturation, hue and contrast")
