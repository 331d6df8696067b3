"""Compile the Triton kernels without a GPU, and print their registers, spills and shared memory.

With --loops it also prints the machine instructions in each innermost loop. For the instructions that a
call executes, see `python -m tests.simulator`.
"""

from argparse import ArgumentParser
from collections.abc import Iterator
from typing import Any

import torch

from fastcrop.bench.operators import DTYPES, OPERATORS, USUAL_CALLS, Shape
from fastcrop.triton_kernels.choice.winners import trying
from tools.offline_gpu import SHARED_BYTES, compiling_for, inner_loops, resources


def compiled_kernels(
    target: str, operator: str, shape: Shape, dtype: torch.dtype, candidates: bool = False
) -> Iterator[tuple[str, Any]]:
    """The kernels of one call, forward and backward, each with the candidate that first launched it."""
    work, seen = OPERATORS[operator].work(shape, dtype, torch.device("cpu"), "triton"), set()
    trials: list[dict[str, str]] = [{}]
    for answers in trials:
        with compiling_for(target) as kernels, trying(answers) as trial:
            work()
        if candidates and not answers:
            trials += [
                {question: other} for question, (_, *others) in trial.questions.items() for other in others
            ]
        for kernel in kernels:
            if kernel.hash not in seen:
                seen.add(kernel.hash)
                yield next(iter(answers.values()), "default"), kernel


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    add = parser.add_argument
    add(
        "calls",
        nargs="*",
        metavar="OPERATOR,SIZE,...",
        help="such as ss2d,16,32,32,384,24,1 (default: some of each)",
    )
    add("--target", choices=SHARED_BYTES, default="sm_90")
    add("--dtype", choices=DTYPES, default="bf16")
    add("--candidates", action="store_true", help="also those that `fastcrop tune` tries")
    add("--loops", action="store_true")
    args = parser.parse_args()
    for operator, shape in [parse_call(call) for call in args.calls] or USUAL_CALLS:
        print(operator, *shape)
        for candidate, kernel in compiled_kernels(
            args.target, operator, shape, DTYPES[args.dtype], args.candidates
        ):
            cost = {"shared": kernel.metadata.shared}
            if args.target.startswith("sm"):
                cost |= resources(kernel) | ({"loops": inner_loops(kernel)} if args.loops else {})
            print(
                "",
                kernel.name,
                *(f"{name} {value}" for name, value in cost.items()),
                candidate,
                sep="  ",
                flush=True,
            )


def parse_call(word: str) -> tuple[str, Shape]:
    operator, *sizes = word.split(",")
    return operator, tuple(map(int, sizes))


if __name__ == "__main__":
    main()
