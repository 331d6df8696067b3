"""Train a model. The same command resumes an interrupted run."""

from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from pathlib import Path
from types import ModuleType

import torch

from fastcrop.cli.recipes import RECIPES


def add_arguments(parser: ArgumentParser) -> None:
    recipes = parser.add_subparsers(dest="recipe", required=True)
    for name, module in RECIPES.items():
        recipe = recipes.add_parser(name, help=module.__doc__, description=module.__doc__)
        _add_shared_arguments(recipe, module)
        module.add_arguments(recipe)


def _add_shared_arguments(parser: ArgumentParser, module: ModuleType) -> None:
    add = parser.add_argument
    presets = "; ".join(f"{name}: {summary}" for name, summary in module.PRESETS.items())
    add("--data", type=Path, required=True, metavar="DIR", help=module.DATA)
    add("--out", type=Path, required=True, metavar="DIR", help="where weights, checkpoint and metrics go")
    first, *_ = module.PRESETS
    add("--preset", choices=list(module.PRESETS), default=first, help=f"{presets} (default: {first})")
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
    from fastcrop.training.heap import keep_freed_memory
    from fastcrop.training.speedups import Speedups
    from fastcrop.training.trainer import Trainer
    from fastcrop.training.trainer.options import configure

    kind, presets = RECIPES[args.recipe].load()
    recipe, schedule = configure(kind, args.data, presets[args.preset], args.options, vars(args))
    speedups = Speedups(bf16=not args.no_bf16, compile=args.compile, cuda_graph=not args.no_cuda_graph)
    keep_freed_memory()
    try:
        signal = Trainer(recipe, schedule, args.out, args.device, speedups).run(args.max_steps)
    except (MemoryError, torch.OutOfMemoryError) as error:
        raise ValueError(
            f"out of memory at --batch-size {schedule.batch_size}. Half of it with twice the --accumulation "
            "is still the same run; otherwise choose a smaller model or image size"
        ) from error
    return 0 if signal is None else 128 + signal
