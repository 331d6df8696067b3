"""Measure trained weights on a dataset, by the papers' metrics."""

import json
from argparse import ArgumentParser, Namespace
from pathlib import Path

from fastcrop.cli.recipes import RECIPES

# Each of these recipes' modules has `EVALUATION`, its help; `add_eval_arguments(parser)`, which adds
# --weights and --split; and `evaluate(args, device)`, which returns a `fastcrop.training.evaluation.report.Report`.
_EVALUATED = {name: module for name, module in RECIPES.items() if hasattr(module, "EVALUATION")}


def add_arguments(parser: ArgumentParser) -> None:
    recipes = parser.add_subparsers(dest="recipe", required=True)
    for name, module in _EVALUATED.items():
        recipe = recipes.add_parser(name, help=module.EVALUATION, description=module.EVALUATION)
        add = recipe.add_argument
        add("--data", type=Path, required=True, metavar="DIR", help="the dataset, as downloaded")
        module.add_eval_arguments(recipe)
        add("--batch-size", type=int, default=16, metavar="N", help="default: 16")
        add("--device", help="cpu, cuda or cuda:N (default: the GPU if there is one)")
        add("--json", action="store_true", help="print one JSON line and nothing else")


def run(args: Namespace) -> int:
    from fastcrop.training.runtime.devices import choose_device

    if args.batch_size < 1:  # now, not after reading the whole dataset
        raise ValueError(f"--batch-size must be at least 1, got {args.batch_size}")
    report = RECIPES[args.recipe].evaluate(args, choose_device(args.device))
    if args.json:
        print(json.dumps(report.record(), allow_nan=False))
    else:
        report.show()
    return 0
