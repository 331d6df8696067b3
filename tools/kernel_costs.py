"""Compile the Triton kernels without a GPU, and print their registers, spills and loop lengths.

A loop's length is its static instruction count for each unit of a thread's work: one state at one
step of the scan, or one query and key of attention. It is a lead, not a timing.
"""

import json
from argparse import ArgumentParser
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from fastcrop.ops.attention.dropout import Dropout
from fastcrop.ops.selective_scan.arguments import Scan
from fastcrop.testing import attention_inputs, scan_inputs, ss2d_inputs
from fastcrop.triton_kernels import assignment
from fastcrop.triton_kernels.attention import launch as attention
from fastcrop.triton_kernels.selective_scan import launch as selective_scan
from fastcrop.triton_kernels.selective_scan.runs import CHUNK
from fastcrop.triton_kernels.ss2d import launch as ss2d
from tools.gpu_check.candidates import Candidate, candidates, trying
from tools.offline_gpu import TARGETS, Launch, compiling_for, inner_loops, resources

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# (D, R, N): the third stage of VMamba-T and of its vanilla model, then every other published stage.
USUAL_CORES = [(384, 24, 1), (768, 24, 16)]
ALL_CORES = [
    (ratio * width << stage, (width << stage) // 16, states)
    for ratio, states in [(1, 1), (2, 1), (2, 16)]
    for width in (96, 128)
    for stage in range(4)
]


def launch_ss2d(dtype: torch.dtype, D: int, R: int, N: int, size: tuple[int, int, int] = (2, 33, 20)) -> None:
    x, x_proj_weight, *parameters = ss2d_inputs(*size, D, R, N, dtype=dtype, device="meta").values()
    y, projection = torch.ops.fastcrop.ss2d(x, x_proj_weight, *parameters, None)
    ss2d.forward(x, projection, *parameters, y)
    ss2d.backward(x, projection, *parameters, y)


def launch_scan(dtype: torch.dtype, N: int, batch: int = 1, length: int = 3136) -> None:
    """As VMamba calls it. A small batch is split into chunks, which takes every kernel."""
    scan = Scan(**scan_inputs(batch, 384, length, N, 4, dtype=dtype, device="meta"), z=None)
    y, last_state, checkpoints = torch.ops.fastcrop.selective_scan(*scan, True, False, None)
    checkpoints = checkpoints.view(*last_state.shape[:2], -1, last_state.shape[2])
    selective_scan.forward(scan.u, scan, True, y, last_state, checkpoints)
    selective_scan.backward(scan.u, scan, True, y, None, checkpoints)


def launch_attention(dtype: torch.dtype, training: bool, size: tuple[int, int, int] = (16, 90, 256)) -> None:
    """AesCrop's heads; `training` adds dropout and the prior's gradient."""
    batch, queries, keys = size
    q, k, v, prior = attention_inputs(batch, 8, queries, keys, dtype=dtype, device="meta").values()
    bias, seed = prior[:, None, None], torch.empty((), dtype=torch.int64, device="meta") if training else None
    out, stats = torch.ops.fastcrop.biased_attention(q, k, v, bias, seed, False, None, 0.1, None)
    arguments = q, k, v, bias, Dropout.of(seed, 0.1), out, stats, False, 0.125
    attention.forward(*arguments)
    attention.backward(*arguments, out, *map(torch.empty_like, (q, k, v)), training)


def launch_assignment(queries: int, targets: int) -> None:
    cost = torch.empty(96, queries, targets, device="meta")
    assignment.forward(cost, cost[:, 0].bool(), cost[..., 0].long())


def _cases(
    dtype: torch.dtype, cores: list[tuple[int, int, int]]
) -> Iterator[tuple[str, Callable[..., None]]]:
    for D, R, N in cores:
        yield f"D={D} R={R} N={N}", partial(launch_ss2d, dtype, D, R, N)
    for N in sorted({N for _, _, N in cores}):
        yield f"N={N}", partial(launch_scan, dtype, N)
    yield "64/32", partial(launch_attention, dtype, False)
    yield "64/32 training", partial(launch_attention, dtype, True)


def _candidate_cases(dtype: torch.dtype) -> Iterator[tuple[str, Callable[..., None]]]:
    """The sweep's candidates, at one shape for each list of them."""

    def launch(operator: str, candidate: Candidate, run: Callable[[], None]) -> None:
        with trying(operator, candidate):
            run()

    for operator, shape, run in [
        *(("ss2d", core, partial(launch_ss2d, dtype, *core)) for core in USUAL_CORES),
        *(("scan", (N,), partial(launch_scan, dtype, N)) for N in (1, 16)),
        ("attention", (), partial(launch_attention, dtype, False)),
        ("assignment", (), partial(launch_assignment, 90, 37)),
    ]:
        yield f"{operator} {shape} shipped", run
        for candidate in candidates(operator, shape):
            yield f"{operator} {shape} {candidate}", partial(launch, operator, candidate, run)


def _work_in_a_loop(launch: Launch) -> int:
    """What one program does in one trip."""
    named = launch.arguments
    if "scan" in named:
        return CHUNK.value * named["S"].BLOCK.value
    if "S" in named:
        return ss2d.TILE.value * named["S"].BLOCK_D.value * named["S"].BLOCK_N.value
    return named["LANES"] * named.get("BATCHED", 1) if "LANES" in named else named["OWN"] * named["STEP"]


def _cost(launch: Launch, target: str, loops: bool) -> dict[str, Any]:
    kernel = launch.kernel
    cost = {"kernel": kernel.name, "shared": kernel.metadata.shared}
    if target.startswith("sm"):
        cost |= resources(kernel)
        if loops:
            per_thread = _work_in_a_loop(launch) / (32 * kernel.metadata.num_warps)
            cost["loops"] = [round(n / per_thread, 1) for n in inner_loops(kernel)]
    return cost


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--target", choices=TARGETS, default="sm_90")
    parser.add_argument("--dtype", choices=DTYPES, nargs="+", default=["bf16"])
    parser.add_argument("--all-cores", action="store_true", help="every stage of every published VMamba")
    parser.add_argument("--candidates", action="store_true", help="the configurations that the sweep tries")
    parser.add_argument("--no-loops", action="store_true", help="skip the disassembly, which is slow")
    parser.add_argument("--json", action="store_true", help="print JSON Lines")
    args = parser.parse_args()
    cores, shown = ALL_CORES if args.all_cores else USUAL_CORES, set()
    for dtype in args.dtype:
        for case, run in _candidate_cases(DTYPES[dtype]) if args.candidates else _cases(DTYPES[dtype], cores):
            with compiling_for(args.target) as launches:
                run()
            for launch in launches:
                if args.candidates and launch.kernel.hash in shown:
                    continue
                shown.add(launch.kernel.hash)
                row = {"dtype": dtype, "case": case, **_cost(launch, args.target, not args.no_loops)}
                print(
                    json.dumps(row) if args.json else "  ".join(f"{k} {v}" for k, v in row.items()),
                    flush=True,
                )


if __name__ == "__main__":
    main()
