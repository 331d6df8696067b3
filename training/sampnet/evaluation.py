"""`fastcrop eval sampnet`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

import torch

from fastcrop.training.evaluation.report import Evaluation, Report
from fastcrop.training.sampnet.checkpoint import load_sampnet
from fastcrop.training.sampnet.recipe import ScoreRecipe


def _add_flags(parser: ArgumentParser) -> None:
    parser.add_argument("--weights", type=Path, metavar="FILE", help="default: the authors', downloaded once")


def _evaluate(args: Namespace, device: torch.device) -> Report:
    model = load_sampnet(args.weights).to(device)
    report = Report.of(
        ScoreRecipe(args.data, model.config), model, args.data.resolve().name, args.split, args.batch_size
    )
    report.notes = [
        "emd has exponent 2. accuracy is in percent: agreement on a score above 2.6.",
        "The constant is the training images' average distribution; its correlations are shown as 0.",
    ]
    return report


EVALUATION = Evaluation(
    "SAMP-Net's MSE, EMD, SRCC and LCC on CADB, beside a constant prediction.", _add_flags, _evaluate
)
