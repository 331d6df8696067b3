"""Train the AesCrop cropper on GAIC."""

from argparse import ArgumentParser
from pathlib import Path
from typing import Any

DATA = "GAIC v1 or v2, as downloaded"
PRESETS = {"paper": "the paper's model and schedule", "starter": "a small model that trains on a CPU"}


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--prior", choices=["mcab", "saliency", "none"], help="what guides attention (default: the preset's)")
    add("--classifier-weights", type=Path, metavar="FILE", help="the composition classifier that mcab needs")
    add("--backbone", metavar="NAME", help="a VMamba variant in place of the preset's")
    add("--backbone-weights", type=Path, metavar="FILE", help="a VMamba checkpoint (default: from scratch)")


def load() -> tuple[Any, Any]:
    from fastcrop.training.aescrop import recipe

    return recipe.CropRecipe, recipe.PRESETS
