"""Run an unmodified project on fastcrop's kernels."""

import os
import shutil
import subprocess
import sys
from argparse import REMAINDER, ArgumentParser, Namespace
from pathlib import Path

from fastcrop.dropin.imports.report import RECORD_VARIABLE

_PACKAGE = Path(__file__).parents[1]
_STARTUP = _PACKAGE / "dropin" / "startup"


def add_arguments(parser: ArgumentParser) -> None:
    parser.usage = "fastcrop run [-h] {SCRIPT | -m MODULE | PROGRAM} [ARGUMENT ...]"
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module, as `python -m` does")
    parser.add_argument(
        "words",
        nargs=REMAINDER,
        metavar="SCRIPT ...",
        help="a Python script, or a program that starts one (torchrun, bash), and its arguments",
    )


def run(args: Namespace) -> int:
    """Becomes a fresh Python, so the script's argv, path, tracebacks, signals and exit code are its own.

    The drop-ins travel in the environment, and so reach every process that the script starts.
    """
    command = _command(args.words, args.is_module)
    if not _STARTUP.is_dir():
        raise FileNotFoundError(f"{_STARTUP} is missing from this installation")
    folders = [str(_STARTUP), os.environ.get("PYTHONPATH")]
    if _PACKAGE.parent == Path.cwd():  # `python -m fastcrop` in a checkout that is not installed
        folders.append(str(_PACKAGE.parent))
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, folders))}
    environment.pop(RECORD_VARIABLE, None)  # a run within a run has its own closing line
    if sys.platform == "win32":  # where exec returns to the shell at once
        return subprocess.call(command, env=environment)
    os.execve(command[0], command, environment)


def _command(words: list[str], is_module: bool) -> list[str]:
    if not words:
        raise ValueError("name a script to run, as in: fastcrop run train.py --epochs 3")
    target = Path(words[0])
    python = [sys.executable, *["-u"] * getattr(sys.stdout, "write_through", False)]  # torchrun passes -u
    if is_module:
        return [*python, "-m", *words]
    if target.suffix != ".py" and (program := shutil.which(words[0])):
        return [program, *words[1:]]
    if not target.exists():
        raise FileNotFoundError(f"{target} is neither a file nor a program on PATH")
    return [*python, *words]
