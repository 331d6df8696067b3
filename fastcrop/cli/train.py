"""Train a model. The same command resumes an interrupted run."""

from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from pathlib import Path

import torch

from fastcrop.training.aescrop.composition import CompositionRecipe
from fastcrop.training.aescrop.detection import DetectionRecipe
from fastcrop.training.aescrop.distillation import DistillationRecipe
from fastcrop.training.aescrop.recipe import CropRecipe
from fastcrop.training.crops.teacher.recipe import TeacherRecipe
from fastcrop.training.heap import keep_freed_memory
from fastcrop.training.ranker.recipe import RankerRecipe
from fastcrop.training.recipe import Recipe
from fastcrop.training.sampnet.recipe import ScoreRecipe
from fastcrop.training.schedule import Schedule
from fastcrop.training.speedups import Speedups
from fastcrop.training.trainer import Trainer
from fastcrop.training.trainer.options import configure

RECIPES: dict[str, type[Recipe]] = {
    "aescrop": CropRecipe,
    "composition": CompositionRecipe,
    "detection": DetectionRecipe,
    "sampnet": ScoreRecipe,
    "teacher": TeacherRecipe,
    "ranker": RankerRecipe,
    "distilled": DistillationRecipe,
}


def add_arguments(parser: ArgumentParser) -> None:
    recipes = parser.add_subparsers(dest="recipe", required=True)
    for name, kind in RECIPES.items():
        recipe = recipes.add_parser(name, help=kind.summary, description=kind.summary)
        _add_shared_arguments(recipe, kind)
        kind.add_flags(recipe)


def _add_shared_arguments(parser: ArgumentParser, kind: type[Recipe]) -> None:
    add = parser.add_argument
    presets = "; ".join(f"{name}: {preset.summary}" for name, preset in kind.presets.items())
    add("--data", type=Path, required=True, metavar="DIR", help=kind.dataset)
    add("--out", type=Path, required=True, metavar="DIR", help="where weights, checkpoint and metrics go")
    first, *_ = kind.presets
    add("--preset", choices=list(kind.presets), default=first, help=f"{presets} (default: {first})")
    add("--options", type=Path, metavar="FILE", help="JSON that changes the preset, or a run's options.json")
    add("--max-steps", type=int, metavar="N", help="stop once the run has N steps; it can be resumed")
    add("--device", help="cpu, cuda or cuda:N (default: the GPU if there is one)")

    add = parser.add_argument_group("schedule", "Each replaces the preset's and the file's.").add_argument
    add("--seed", type=int, metavar="N")
    add("--epochs", type=int, metavar="N")
    add("--batch-size", type=int, metavar="N", help="photographs in one pass of one process")
    add("--accumulation", type=int, metavar="N", help="passes whose gradients add up to one step")
    add("--learning-rate", type=float, metavar="RATE", help="outside the backbone")
    add("--backbone-learning-rate", type=float, metavar="RATE")
    add("--validate-every", type=int, metavar="EPOCHS")

    add = parser.add_argument_group("speed").add_argument
    add("--compile", action=BooleanOptionalAction, help="torch.compile (default: for a long run on a GPU)")
    add("--no-cuda-graph", action="store_true", help="launch each step's kernels one by one")
    add("--no-bf16", action="store_true", help="compute in float32 on a GPU too")


def run(args: Namespace) -> int:
    kind = RECIPES[args.recipe]
    recipe, schedule = configure(kind, args.data, kind.presets[args.preset], args.options, vars(args))
    speedups = Speedups(bf16=not args.no_bf16, compile=args.compile, cuda_graph=not args.no_cuda_graph)
    keep_freed_memory()
    try:
        signal = Trainer(recipe, schedule, args.out, args.device, speedups).run(args.max_steps)
    except (MemoryError, torch.OutOfMemoryError) as error:
        raise ValueError(_advice_on_memory(schedule)) from error
    return 0 if signal is None else 128 + signal


def _advice_on_memory(schedule: Schedule) -> str:
    size, smaller = schedule.batch_size, "choose a smaller model or image size, in another folder"
    part = next((part for part in range(size // 2, 0, -1) if size % part == 0), None)
    if part is None:
        return f"out of memory at --batch-size 1: {smaller}"
    return (
        f"out of memory at --batch-size {size}. --batch-size {part} --accumulation "
        f"{schedule.accumulation * size // part} carries on with the same photographs in each step, though "
        f"dropout and batch norm then give other numbers. Otherwise {smaller}"
    )
