"""The `fastcrop` command. Each subcommand is a module with `add_arguments` and `run`."""

import sys
from argparse import ArgumentParser
from collections.abc import Sequence

import fastcrop
from fastcrop.cli import bench, crop, doctor, eval, run, score, train
from fastcrop.ops.backends import BackendError, requested_backend

_COMMANDS = {
    "crop": crop,
    "score": score,
    "doctor": doctor,
    "bench": bench,
    "run": run,
    "train": train,
    "eval": eval,
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = ArgumentParser(prog="fastcrop", description=fastcrop.__doc__)
    parser.add_argument("--version", action="version", version=f"fastcrop {fastcrop.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        module.add_arguments(commands.add_parser(name, help=module.__doc__, description=module.__doc__))
    args = parser.parse_args(argv)
    try:
        requested_backend()  # a misspelt FASTCROP_BACKEND stops here, before any work
        return _COMMANDS[args.command].run(args)
    except (ValueError, OSError, ImportError, BackendError) as error:
        print(f"fastcrop {args.command}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
