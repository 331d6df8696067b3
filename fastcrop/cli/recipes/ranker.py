"""Train a ranker, the kind of cropper that comes with the package, on GAIC."""

from argparse import ArgumentParser
from pathlib import Path
from typing import Any

DATA = "GAIC v1 or v2, as downloaded"
PRESETS = {"starter": "the model that comes with the package"}


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--teacher-weights", type=Path, metavar="FILE", help="from train teacher")
    add("--image-size", type=int, metavar="PIXELS", help="the side that photographs are resized to")


def load() -> tuple[Any, Any]:
    from fastcrop.training.ranker import recipe

    return recipe.RankerRecipe, recipe.PRESETS
