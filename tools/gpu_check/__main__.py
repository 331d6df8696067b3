"""The command: which stages there are, in order of value, and the minutes that each gets."""

import os
import signal
import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path
from tempfile import TemporaryDirectory

from tools import gpu_check
from tools.gpu_check.stages import Stage, run_stages
from tools.gpu_check.summary import summarise

_TESTS = ["tests", "--ignore=tests/triton_kernels", "--ignore=tests/test_packaging.py"]  # those use no GPU


def phases(workers: int) -> dict[str, list[Stage]]:
    """Before each timed stage, several workers share the GPU to compile and check its kernels."""

    def items(*names: str) -> list[str]:
        return [f"tools/gpu_check/{name}" for name in names]

    return {
        "figures": [
            Stage("right", 3, items("correctness.py", "timings.py::test_warm_up"), workers, patience=150),
            Stage("headline", 3.5, items("timings.py::test_headline"), patience=75),
            Stage("training", 2.5, items("training.py"), patience=300),
        ],
        "sweep": [
            Stage("candidates", 3, items("sweep.py::test_candidates_are_right"), workers, patience=180),
            Stage(
                "sweep", 2, items("sweep.py::test_candidates_speed", "sweep.py::test_profile"), patience=75
            ),
        ],
        "time": [
            Stage(
                "time",
                4,
                items("timings.py::test_other", "timings.py::test_first_backbone_step"),
                patience=75,
            ),
        ],
        "check": [
            Stage("tests", 5, [*_TESTS, *items("sanitizers.py"), "-m", "not alone"], workers, patience=180),
            Stage("large", 2, [*_TESTS, "-m", "alone"], patience=90),
        ],
        "compiled": [Stage("compiled", 5, items("timings.py::test_compiled"))],
    }


def _parse() -> Namespace:
    parser = ArgumentParser(prog="python -m tools.gpu_check", description=gpu_check.__doc__)
    add = parser.add_argument
    add("--out", type=Path, required=True, metavar="DIR", help="a folder without earlier results")
    add("--gaic", type=Path, metavar="DIR", help="the dataset that AesCrop trains on")
    add("--phase", nargs="+", choices=phases(1), default=list(phases(1)), help="default: all")
    add("--minutes", type=float, help="the budget, compiling included (default: the phases' own, 30 for all)")
    add("--go-on", action="store_true", help="run although a peer, a library or the dataset is missing")
    add("--only", default="", metavar="WORDS", help="pytest's -k: ss2d, scan, 'attention and triton' ...")
    add("--workers", type=int, default=min(len(os.sched_getaffinity(0)), 16), help="default: cores, up to 16")
    add("--rehearse", action="store_true", help="without a GPU: tiny shapes, and Triton's interpreter")
    args = parser.parse_args()
    if not ((args.minutes is None or args.minutes > 0) and args.workers > 0):
        parser.error("--minutes and --workers must be positive")
    return args


def _missing(args: Namespace) -> list[str]:
    import torch

    from tools.gpu_check import needs

    if not (torch.cuda.is_available() or args.rehearse):
        sys.exit("torch sees no GPU; --rehearse tries this command without one")
    has_dataset = "figures" not in args.phase or (args.gaic and (args.gaic / "images").is_dir())
    return needs.missing() + ["Give --gaic the folder of GAIC's images and annotations."] * (not has_dataset)


def main() -> int:
    args = _parse()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if args.rehearse:
        os.environ |= {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    if missing := _missing(args):
        print(*missing, sep="\n", file=sys.stderr)
        if not args.go_on:
            sys.exit("Nothing was run. With --go-on, the rows that lack a peer have no ratio.")
    stages = [stage for name, phase in phases(args.workers).items() if name in args.phase for stage in phase]
    minutes = args.minutes or sum(stage.minutes for stage in stages)
    with TemporaryDirectory() as cache:  # so that the self-check runs, and no tuned winner is timed
        os.environ |= {
            "FASTCROP_CACHE": cache,
            "FASTCROP_GAIC": str(args.gaic.resolve()) if args.gaic else "",
        }
        try:
            records = run_stages(stages, args.only, 60 * minutes, args.out)
        except OSError as error:
            sys.exit(f"--out {args.out} must be a writable folder without earlier results: {error}")
    text, complete = summarise(records)
    (args.out / "summary.txt").write_text(text)
    print(text, end="")
    return int(not complete)


if __name__ == "__main__":
    sys.exit(main())
