"""The `fastcrop` command. Each subcommand is a module with `add_arguments` and `run`."""

import sys
from argparse import ArgumentParser
from collections.abc import Sequence
from importlib import import_module

import fastcrop
from fastcrop.ops.backends import BackendError, requested_backend

# Only the command that is run is imported, so that none pays for another's libraries.
_COMMANDS = {
    "crop": "Find the best crops of photographs, and save them.",
    "score": "Score the composition of photographs from 1 to 5, with SAMP-Net.",
    "doctor": "Show which backends run here, why others do not, and each one's error against the reference.",
    "bench": "Time the operators, models and commands beside whichever peers are installed.",
    "tune": "Time the candidate kernels on this GPU, and keep the winners.",
    "run": "Run an unmodified project on fastcrop's kernels.",
    "train": "Train a model. The same command resumes an interrupted run.",
    "eval": "Measure trained weights on a dataset, by the papers' metrics.",
}


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    parser = ArgumentParser(prog="fastcrop", description=fastcrop.__doc__)
    parser.add_argument("--version", action="version", version=f"fastcrop {fastcrop.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    parsers = {name: commands.add_parser(name, help=summary) for name, summary in _COMMANDS.items()}
    if not argv or argv[0] not in parsers:
        parser.parse_args(argv)  # prints the help, the version or what is wrong, and exits
    name = argv[0]
    try:
        command = import_module(f"{__name__}.{name}")
        parsers[name].description = command.__doc__
        command.add_arguments(parsers[name])
        args = parser.parse_args(argv)
        requested_backend()  # a misspelt FASTCROP_BACKEND stops here, before any work
        return command.run(args)
    except (ValueError, OSError, ImportError, BackendError) as error:
        print(f"fastcrop {name}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
