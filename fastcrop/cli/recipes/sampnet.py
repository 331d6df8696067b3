"""Train the SAMP-Net composition scorer on CADB."""

from argparse import ArgumentParser
from pathlib import Path
from typing import Any

DATA = "CADB_Dataset, as downloaded"
PRESETS = {
    "paper": "the paper's model and schedule",
    "row1": "Table 1's ResNet-18 alone",
    "row2": "row1 with weighted EMD",
    "row3": "row2 with patterns",
    "row4": "row3 with pattern weights",
    "row5": "row4 with saliency",
    "row6": "row5 on a spatial pyramid",
    "row7": "row5 on an image pyramid",
    "row8": "row2 with attributes",
    "row9": "row5 with attributes",
    "small": "ResNet-18 at 112 px with a narrow head, for a CPU",
    "small-vmamba": "the same on a small VMamba, from scratch",
}
_SWITCHES = {
    "weighted_emd": "weigh every image alike (beta = 1)",
    "pattern_weights": "add up the patterns' vectors",
    "saliency": "pool the features alone",
    "attributes": "no attribute branch or loss",
    "attentional_fusion": "join attribute and composition features as they are",
}


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--backbone", metavar="NAME", help="resnet18 or a VMamba variant, in place of the preset's")
    add("--backbone-weights", type=Path, metavar="FILE", help="default for ResNet-18: ImageNet's, downloaded")
    add("--from-scratch", action="store_true", default=None, help="allow a backbone with random weights")
    add("--patterns", nargs="*", metavar="NAME", help="in place of the preset's; none averages the whole map")
    for name, summary in _SWITCHES.items():
        add(f"--no-{name.replace('_', '-')}", dest=name, action="store_false", default=None, help=summary)


def load() -> tuple[Any, Any]:
    from fastcrop.training.sampnet import presets, recipe

    return recipe.ScoreRecipe, presets.PRESETS
