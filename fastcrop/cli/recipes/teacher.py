"""Train the ranker's teacher on GAIC: a head on DINOv2 and ResNet-18, which it downloads."""

from argparse import ArgumentParser
from typing import Any

DATA = "GAIC v1 or v2, as downloaded"
PRESETS = {"starter": "the starter model's teacher"}


def add_arguments(parser: ArgumentParser) -> None:
    """It has no flags of its own."""


def load() -> tuple[Any, Any]:
    from fastcrop.training.ranker import teacher_recipe

    return teacher_recipe.TeacherRecipe, teacher_recipe.PRESETS
