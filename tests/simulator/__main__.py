"""Runs an operator's compiled kernels forward and backward, and prints their error and their counts.

Counts are for each unit of work: a state at a step of a scan, a query and key of attention, or otherwise an
element. FASTCROP_KERNELS chooses the kernels.
"""

import math
import sys
import warnings
from argparse import ArgumentParser
from collections import Counter

import torch

from fastcrop.bench.operators import DTYPES, OPERATORS
from fastcrop.testing import TOLERANCE, worst_error
from tests.simulator.driver import StandIn
from tools.kernel_costs import parse_call

CPU = torch.device("cpu")


def _units(operator, shape):
    if operator == "ss2d":
        return 4 * math.prod(shape[:4]) * shape[5]
    return math.prod(shape[:4])


def _row(name, counts, units, *more):
    each = [counts[key] / units for key in ("instructions", "barriers", "global_loaded", "global_stored")]
    print(f"{name:28}", *(f"{value:12.2f}" for value in each), *(f"{value:12}" for value in more))


def main():
    parser = ArgumentParser(prog="python -m tests.simulator", description=__doc__)
    parser.add_argument("calls", nargs="+", metavar="OPERATOR,SIZE,...", help="such as ss2d,1,16,16,96,6,1")
    parser.add_argument("--sm", type=int, default=90)
    parser.add_argument("--dtype", choices=DTYPES, default="bf16")
    args = parser.parse_args()
    driver, dtype, wrong = StandIn(), DTYPES[args.dtype], False
    warnings.filterwarnings("ignore", "CUDA initialization")
    headings = "instructions", "barriers", "bytes loaded", "bytes stored", "registers", "spilled", "shared"
    for operator, shape in map(parse_call, args.calls):
        with driver.running(args.sm) as launches:
            results = OPERATORS[operator].work(shape, dtype, CPU, "triton")()
        error, units = (
            worst_error(results, OPERATORS[operator].exact(shape, dtype, CPU)),
            _units(operator, shape),
        )
        wrong |= not error <= TOLERANCE[dtype]
        print(f"{f'{operator}, error {error:.1e}':28}", *(f"{heading:>12}" for heading in headings))
        for launch in launches:
            _row(launch.name, launch.counts, units, launch.registers, launch.spilled, launch.shared)
        _row("in all", sum((launch.counts for launch in launches), Counter()), units)
    return int(wrong)


sys.exit(main())
