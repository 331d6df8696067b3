"""Train AesCrop's composition classifier on KU-PCP."""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from fastcrop.cli.recipes import stage

DATA = "KU-PCP, as downloaded"
PRESETS = stage.PRESETS
EVALUATION = "A composition classifier's accuracy on KU-PCP."


def add_arguments(parser: ArgumentParser) -> None:
    stage.add_stage_arguments(parser, decoder=False)


def load() -> tuple[Any, Any]:
    from fastcrop.training.aescrop import composition

    return composition.CompositionRecipe, composition.PRESETS


def add_eval_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--weights", type=Path, required=True, metavar="FILE", help="from fastcrop train composition")
    add("--split", choices=["train", "val", "test"], default="test", help="default: test")


def evaluate(args: Namespace, device: Any) -> Any:
    from fastcrop.training.aescrop.classifier import CompositionClassifier
    from fastcrop.training.aescrop.composition import CompositionRecipe
    from fastcrop.training.aescrop.handover import load_stage
    from fastcrop.training.evaluation.report import Report

    model = load_stage(CompositionClassifier, args.weights).to(device)
    return Report.of(CompositionRecipe(args.data, model.config), model, "KU-PCP", args.split, args.batch_size)
