"""Measure trained weights on a dataset, by the papers' metrics."""

import json
from argparse import ArgumentParser, Namespace
from pathlib import Path

from fastcrop.training.aescrop import composition, detection
from fastcrop.training.inference import evaluation as cropping
from fastcrop.training.runtime.devices import choose_device
from fastcrop.training.sampnet import evaluation as scoring

_EVALUATIONS = {
    "aescrop": cropping.EVALUATION,
    "composition": composition.EVALUATION,
    "detection": detection.EVALUATION,
    "sampnet": scoring.EVALUATION,
}


def add_arguments(parser: ArgumentParser) -> None:
    recipes = parser.add_subparsers(dest="recipe", required=True)
    for name, (summary, add_flags, _, splits) in _EVALUATIONS.items():
        recipe = recipes.add_parser(name, help=summary, description=summary)
        add = recipe.add_argument
        add("--data", type=Path, required=True, metavar="DIR", help="the dataset, as downloaded")
        add_flags(recipe)
        add("--split", choices=splits, default=splits[-1], help=f"default: {splits[-1]}")
        add("--batch-size", type=int, default=16, metavar="N", help="default: 16")
        add("--device", help="cpu, cuda or cuda:N (default: the GPU if there is one)")
        add("--json", action="store_true", help="print one JSON line and nothing else")


def run(args: Namespace) -> int:
    if args.batch_size < 1:  # now, not after reading the whole dataset
        raise ValueError(f"--batch-size must be at least 1, got {args.batch_size}")
    report = _EVALUATIONS[args.recipe].run(args, choose_device(args.device))
    if args.json:
        print(json.dumps(report.record(), allow_nan=False))
    else:
        report.show()
    return 0
