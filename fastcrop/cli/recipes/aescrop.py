"""Train the AesCrop cropper on GAIC."""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from fastcrop.cli.recipes import stage

DATA = "GAIC v1 or v2, as downloaded"
PRESETS = stage.PRESETS | {
    "starter": "a small AesCrop that needs no other stage (the packaged model is from train ranker)"
}
EVALUATION = "A cropper's Acc K/N on GAIC, or its IoU and boundary displacement on FCDB or FLMS."


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--prior",
        choices=["mcab", "mcab-top", "saliency", "none"],
        help="what guides attention; mcab-top is the most probable class's map alone (default: the preset's)",
    )
    add("--classifier-weights", type=Path, metavar="FILE", help="from train composition; mcab needs them")
    add(
        "--detector-weights", type=Path, metavar="FILE", help="from train detection (default: no pretraining)"
    )
    stage.add_stage_arguments(parser, decoder=True)


def load() -> tuple[Any, Any]:
    from fastcrop.training.aescrop import recipe

    return recipe.CropRecipe, recipe.PRESETS


def add_eval_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--weights", type=Path, metavar="FILE", help="default: the starter model")
    add("--split", choices=["train", "val", "test"], default="test", help="default: test")
    add(
        "--ties",
        choices=["exact", "all"],
        help="on GAIC, count exactly N crops in file order (default), or all that tie with the N-th",
    )
    add("--seed", type=int, default=0, metavar="N", help="of the bootstrap (default: 0)")


def evaluate(args: Namespace, device: Any) -> Any:
    from fastcrop.training.aescrop.evaluation import evaluate_cropper
    from fastcrop.training.inference.proposals import load_cropping_model

    model = load_cropping_model(args.weights).to(device)
    return evaluate_cropper(
        model, args.data, args.split, ties=args.ties, seed=args.seed, batch_size=args.batch_size
    )
