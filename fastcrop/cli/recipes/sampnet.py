"""Train the SAMP-Net composition scorer on CADB."""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

DATA = "CADB_Dataset, as downloaded"
EVALUATION = "SAMP-Net's MSE, EMD, SRCC and LCC on CADB, beside a constant prediction."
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
    "small-vmamba": "the same on the starter model's VMamba",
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


def add_eval_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--weights", type=Path, metavar="FILE", help="the authors' samp_net.pth, or a training run's weights")
    add("--split", choices=["train", "val", "test"], default="test", help="default: test")


def evaluate(args: Namespace, device: Any) -> Any:
    from fastcrop.training.evaluation.report import Report
    from fastcrop.training.sampnet.checkpoint import load_sampnet
    from fastcrop.training.sampnet.recipe import ScoreRecipe

    model = load_sampnet(args.weights).to(device)
    report = Report.of(
        ScoreRecipe(args.data, model.config), model, args.data.resolve().name, args.split, args.batch_size
    )
    report.notes = [
        "emd has exponent 2. accuracy is in percent: agreement on a score above 2.6.",
        "The constant is the training images' average distribution; its correlations are shown as 0.",
    ]
    return report
