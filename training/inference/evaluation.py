"""`fastcrop eval aescrop`: any cropper's metrics, by default the packaged one's."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

import torch

from fastcrop.training.aescrop.evaluation import evaluate_cropper
from fastcrop.training.evaluation.report import Evaluation, Report
from fastcrop.training.inference.proposals import load_cropping_model


def _add_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--weights", type=Path, metavar="FILE", help="default: the packaged model")
    add(
        "--ties",
        choices=["exact", "all"],
        help="on GAIC, count exactly N crops in file order (default), or all that tie with the N-th",
    )
    add("--seed", type=int, default=0, metavar="N", help="of the bootstrap (default: 0)")


def _evaluate(args: Namespace, device: torch.device) -> Report:
    model = load_cropping_model(args.weights).to(device)
    return evaluate_cropper(
        model, args.data, args.split, ties=args.ties, seed=args.seed, batch_size=args.batch_size
    )


EVALUATION = Evaluation(
    "A cropper's Acc K/N and raters' score on GAIC, or its IoU and boundary displacement on FCDB or FLMS.",
    _add_flags,
    _evaluate,
)
