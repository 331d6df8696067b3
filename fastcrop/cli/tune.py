"""Time the candidate kernels on this GPU, and keep the winners.

It times the published models' shapes or, given a script, those that the script uses.
"""

import signal
import subprocess
import sys
from argparse import REMAINDER, ArgumentParser, Namespace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from rich.console import Console

from fastcrop.bench.harness import machine
from fastcrop.bench.harness.timing import replay_seconds
from fastcrop.bench.operators import DTYPES, OPERATORS, half_precision
from fastcrop.bench.tuning import recording
from fastcrop.bench.tuning.workloads import Workload, published
from fastcrop.folders import cache_folder
from fastcrop.training.runtime.progress import progress_bar


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--only", nargs="+", choices=OPERATORS, default=list(OPERATORS), help="operators (default: all)")
    add("--dtype", choices=DTYPES, help="of the published shapes (default: bf16, or fp16 before sm_80)")
    add("script", nargs=REMAINDER, metavar="SCRIPT ...", help="a Python script, and its arguments")
    parser.usage = "fastcrop tune [-h] [--only OPERATOR ... --] [--dtype DTYPE] [SCRIPT [ARGUMENT ...]]"


def run(args: Namespace) -> int:
    device = _gpu()
    from fastcrop.bench.tuning import report, sweep  # imports Triton, which a machine without a GPU may lack

    script = args.script[1:] if args.script[:1] == ["--"] else args.script
    if script and args.dtype:
        raise ValueError("--dtype is for the published shapes; a script's calls keep their own")
    workloads = (
        _recorded(script) if script else published(DTYPES[args.dtype] if args.dtype else half_precision())
    )
    chosen = [workload for workload in workloads if workload.operator in args.only]
    if not chosen:
        raise ValueError(f"{script[0] if script else 'the published models'} made no call that can be tuned")

    with progress_bar(Console(stderr=True)) as bar:
        task = bar.add_task("Tuning", total=2 * len(chosen), completed=-1, detail="")
        timer = partial(replay_seconds, device=device, budget=sweep.BUDGET)
        tuning = sweep.tune(chosen, device, timer, lambda detail: bar.update(task, advance=1, detail=detail))
    print(machine.summary(machine.describe(device)), "", *report.lines(tuning), sep="\n")
    tuning.keep()
    print(f"The winners are kept in {cache_folder('kernels')}.", file=sys.stderr)
    return int(any("default" not in found.seconds for found in tuning.findings))


def _gpu() -> torch.device:
    if not torch.cuda.is_available():
        raise ValueError("torch sees no GPU, and the CPU's kernels need no tuning")
    return torch.device("cuda")


def _recorded(script: list[str]) -> list[Workload]:
    if not Path(script[0]).is_file():
        raise FileNotFoundError(f"{script[0]} is not a file")
    print(f"Recording the shapes that {script[0]} uses. Press Ctrl-C after a few steps.", file=sys.stderr)
    with TemporaryDirectory() as folder:
        file = Path(folder, "calls.jsonl")
        file.touch()
        command = [sys.executable, "-m", "fastcrop", "run", "-m", recording.__name__, str(file), *script]
        usual = signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl-C is for the script
        try:
            subprocess.run(command, check=False)
        finally:
            signal.signal(signal.SIGINT, usual)
        return list(recording.read(file))
