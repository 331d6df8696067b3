"""The command: which stages there are, and what each gets of the budget."""

import os
import signal
import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

from tools import gpu_check
from tools.gpu_check.stages import Stage, run_stages
from tools.gpu_check.summary import summarise

PHASES = ("check", "sweep", "time")
_HERE = "tools/gpu_check"
_TESTS = ["tests", "--ignore=tests/triton_kernels", "--ignore=tests/test_packaging.py"]  # those only compile


def plan(phases: list[str], workers: int) -> list[Stage]:
    """Whatever can share the GPU does so first, and leaves every kernel compiled for the rest."""
    shared = {
        "time": [f"{_HERE}/timings.py::test_warm_up"],
        "sweep": [f"{_HERE}/sweep.py::test_candidate_is_right"],
        "check": [*_TESTS, f"{_HERE}/sanitizers.py", "-m", "not alone"],
    }
    together = [argument for phase, arguments in shared.items() if phase in phases for argument in arguments]
    alone = {
        "check": Stage("large", 2, [*_TESTS, "-m", "alone"], patience=90),
        "sweep": Stage("sweep", 3, [f"{_HERE}/sweep.py", "--deselect", *shared["sweep"]]),
        "time": Stage("time", 7, [f"{_HERE}/timings.py", "--deselect", *shared["time"]], patience=75),
    }
    return [
        Stage("shared", 8 if "check" in phases else 3, together, workers, patience=180),
        *(stage for phase, stage in alone.items() if phase in phases),
    ]


def _parse() -> Namespace:
    parser = ArgumentParser(prog="python -m tools.gpu_check", description=gpu_check.__doc__)
    add = parser.add_argument
    add("--out", type=Path, required=True, metavar="DIR", help="a folder without earlier results")
    add("--minutes", type=float, default=8, help="the budget, compiling included (default: 8)")
    add("--phase", nargs="+", choices=PHASES, default=PHASES, help="default: all")
    add("--only", default="", metavar="WORDS", help="pytest's -k: ss2d, scan, 'attention and triton' ...")
    add("--workers", type=int, default=min(len(os.sched_getaffinity(0)), 16), help="default: cores, up to 16")
    add("--rehearse", action="store_true", help="without a GPU: tiny shapes, and Triton's interpreter")
    args = parser.parse_args()
    if not (args.minutes > 0 and args.workers > 0):
        parser.error("--minutes and --workers must be positive")
    return args


def main() -> int:
    args = _parse()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if args.rehearse:
        os.environ |= {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    else:
        import torch

        if not torch.cuda.is_available():
            sys.exit("torch sees no GPU; --rehearse tries this command without one")
    try:
        records = run_stages(plan(args.phase, args.workers), args.only, 60 * args.minutes, args.out)
    except OSError as error:
        sys.exit(f"--out {args.out} must be a writable folder without earlier results: {error}")
    text, complete = summarise(records)
    (args.out / "summary.txt").write_text(text)
    print(text, end="")
    return int(not complete)


if __name__ == "__main__":
    sys.exit(main())
