"""Train a model. The same command resumes an interrupted run."""

from argparse import ArgumentParser, Namespace
from dataclasses import replace
from pathlib import Path
from typing import Any


def add_arguments(parser: ArgumentParser) -> None:
    recipes = parser.add_subparsers(dest="recipe", required=True)
    summary = "Train the AesCrop cropper on GAIC."
    add = recipes.add_parser("aescrop", help=summary, description=summary).add_argument
    add("--data", type=Path, required=True, metavar="DIR", help="GAIC v1 or v2, as downloaded")
    add("--out", type=Path, required=True, metavar="DIR", help="where weights, checkpoint and metrics go")
    add(
        "--preset",
        choices=["paper", "starter"],
        default="paper",
        help="the paper's model and schedule (default), or a small model that trains on a CPU",
    )
    add("--max-steps", type=int, metavar="N", help="stop once the run has N steps; it can be resumed")
    add("--device", help="cpu, cuda or cuda:N (default: the GPU if there is one)")
    add("--seed", type=int, metavar="N", help="default: 0")
    add("--epochs", type=int, metavar="N", help="default: the preset's")
    add("--batch-size", type=int, metavar="N", help="default: the preset's")
    add("--learning-rate", type=float, metavar="RATE", help="outside the backbone (default: the preset's)")
    add("--backbone-learning-rate", type=float, metavar="RATE", help="default: the preset's")
    add("--prior", choices=["mcab", "saliency", "none"], help="what guides attention (default: the preset's)")
    add("--classifier-weights", type=Path, metavar="FILE", help="the composition classifier that mcab needs")
    add("--backbone", metavar="NAME", help="a VMamba variant in place of the preset's")
    add("--backbone-weights", type=Path, metavar="FILE", help="a VMamba checkpoint (default: from scratch)")


def run(args: Namespace) -> int:
    from fastcrop.training.aescrop.recipe import PRESETS, CropRecipe
    from fastcrop.training.trainer import Trainer

    config, schedule = PRESETS[args.preset]
    config = replace(config, **_given(args, "prior", "backbone"))
    schedule = replace(
        schedule, **_given(args, "seed", "epochs", "batch_size", "learning_rate", "backbone_learning_rate")
    )
    recipe = CropRecipe(args.data, config, args.backbone_weights, args.classifier_weights)
    signal = Trainer(recipe, schedule, args.out, args.device).run(args.max_steps)
    return 0 if signal is None else 128 + signal


def _given(args: Namespace, *names: str) -> dict[str, Any]:
    return {name: getattr(args, name) for name in names if getattr(args, name) is not None}
