"""Show which backends and kernels run here and why, and each backend's error against the reference."""

import os
import subprocess
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator

import torch
from rich.console import Console
from rich.table import Table

from fastcrop.bench.harness.machine import describe, summary
from fastcrop.bench.operators import OPERATORS, USUAL_CALLS, Shape, half_precision
from fastcrop.dropin.imports import installed_copy
from fastcrop.dropin.stand_ins import EXTENSIONS
from fastcrop.ops.backends import requested_backend
from fastcrop.ops.preferences import prefers_cuda
from fastcrop.testing import TOLERANCE, worst_error

_AWKWARD_SHAPES = {
    "ss2d": (1, 3, 5, 24, 2, 3),
    "selective_scan": (1, 24, 70, 3, 2),
    "biased_attention": (2, 2, 9, 21),
    "norm": (3, 5, 37),
    "depthwise_conv": (2, 5, 7, 19),
    "causal_conv1d": (2, 19, 37),
}


def add_arguments(parser: ArgumentParser) -> None:
    parser.epilog = "Exits with 1 if a backend that runs gives a wrong result."


def run(args: Namespace) -> int:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    console = Console(markup=False, highlight=False)
    console.print(summary(describe(device)), "", sep="\n")
    rows = [row for operator in _AWKWARD_SHAPES for row in _backends(operator, device)]
    console.print(_table(["Operator", "Backend", "Device", "Status"], rows), "", sep="\n")
    console.print(
        "Errors are the largest relative ones of an fp32 output and its gradients, against float64."
    )
    if device.type == "cuda":
        dtype = half_precision()
        with console.status("Compiling the kernels for some usual calls"):
            calls = [
                [name, "x".join(map(str, shape)), *_kernels(name, shape, dtype, device)]
                for name, shape in USUAL_CALLS
            ]
        console.print("", _table(["Operator", f"Shape, in {dtype}", "Kernels", "Why"], calls), sep="\n")
    console.print("", _table(["Module", "Under fastcrop run", "Installed copy"], [*_modules()]), sep="\n")
    return int(any(status.startswith("WRONG") for *_, status in rows))


def _table(headings: list[str], rows: list[list[str]]) -> Table:
    table = Table(*headings, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*row)
    return table


def _backends(name: str, best_device: torch.device) -> Iterator[list[str]]:
    operator, shape, statuses = OPERATORS[name], _AWKWARD_SHAPES[name], {}
    devices = dict.fromkeys(operator.backends.modules, best_device) | {"cpu": torch.device("cpu")}
    expected = operator.exact(shape, torch.float32, devices["cpu"])
    for backend in operator.backends.modules:
        try:
            error = worst_error(operator.work(shape, torch.float32, devices[backend], backend)(), expected)
            statuses[backend] = f"{'ok' if error <= TOLERANCE[torch.float32] else 'WRONG'}, error {error:.1e}"
        except Exception as reason:  # whatever stops a backend is the diagnosis
            statuses[backend] = f"unavailable: {reason}"
    for backend, status in statuses.items():
        candidates = operator.backends.candidates(devices[backend], torch.float32)
        usable = [
            other for other in candidates if not statuses.get(other, "unavailable").startswith("unavailable")
        ]
        yield [name, backend, devices[backend].type, status + " (default)" * (usable[:1] == [backend])]


def _kernels(name: str, shape: Shape, dtype: torch.dtype, device: torch.device) -> tuple[str, str]:
    """Which kernels such a call takes, and why."""
    backends = OPERATORS[name].backends
    try:
        from fastcrop.triton_kernels.choice.self_check import watching_decisions

        with watching_decisions() as decisions:
            OPERATORS[name].work(shape, dtype, device)()
    except Exception as reason:
        return "unknown", str(reason)
    backend = backends.in_use(device, dtype)
    if backend == "triton":
        if not decisions:
            return "triton, portable", "there are no tuned kernels for this call"
        return f"triton, {'tuned' if decisions[-1].tuned else 'portable'}", decisions[-1].reason
    if requested_backend():
        return backend, "FASTCROP_BACKEND"
    if backend == "cuda" and prefers_cuda(backends.operator, device.index, dtype):
        return backend, "it is preferred to Triton on this GPU"
    return backend, "the backends ahead of it failed, as the warning says"


def _modules() -> Iterator[list[str]]:
    for name in EXTENSIONS:
        status = _installed_status(name, "import torch")
        yield [
            name,
            "fastcrop" + ", if a trial gives the same results" * status.startswith("imports"),
            status,
        ]
    for name in (
        "mamba_ssm",
        "causal_conv1d",
    ):  # these are kept, so they must import once they have our extensions
        status = _installed_status(name, "import fastcrop; fastcrop.dropin.install()")
        yield [name, "fastcrop" if status == "none" else "the installed copy, on fastcrop", status]


def _installed_status(name: str, preamble: str) -> str:
    if (spec := installed_copy(name)) is None:
        return "none"
    result = subprocess.run(  # in its own process, since a broken extension can crash one
        [sys.executable, "-c", f"{preamble}; import {name}"],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        capture_output=True,
        text=True,
    )
    if result.returncode == 0:
        return f"imports: {spec.origin}"
    reason = result.stderr.strip().rpartition("\n")[2] if result.returncode == 1 else ""
    return (
        f"broken: {reason or f'its import ends the process with status {result.returncode}'} ({spec.origin})"
    )
