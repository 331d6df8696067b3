"""Show which backends run here, why others do not, and each one's error against the reference."""

import os
import subprocess
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from rich.console import Console
from rich.table import Table
from torch import Tensor

from fastcrop.bench.harness.machine import describe, summary
from fastcrop.dropin.extensions import EXTENSIONS
from fastcrop.dropin.imports import installed_copy
from fastcrop.ops import attention, selective_scan, ss2d
from fastcrop.ops.backends import Backends
from fastcrop.reference.attention import biased_attention as reference_attention
from fastcrop.reference.selective_scan import selective_scan as reference_scan
from fastcrop.reference.ss2d import ss2d as reference_ss2d
from fastcrop.testing import (
    TOLERANCE,
    attention_inputs,
    in_float64,
    output_and_gradients,
    relative_error,
    scan_inputs,
    ss2d_inputs,
)

_OPERATORS: list[tuple[Backends, Callable[..., Tensor], Callable[..., Tensor], Callable[..., Any]]] = [
    (ss2d.backends, ss2d.ss2d, reference_ss2d, partial(ss2d_inputs, 1, 3, 5, 24, 2, 3)),
    (
        selective_scan.backends,
        partial(selective_scan.selective_scan, delta_softplus=True),
        lambda **tensors: reference_scan(**tensors, delta_softplus=True)[0],
        partial(scan_inputs, 1, 24, 70, 3, 2, gated=True),
    ),
    (
        attention.backends,
        attention.biased_attention,
        reference_attention,
        partial(attention_inputs, 2, 2, 9, 21),
    ),
]


def add_arguments(parser: ArgumentParser) -> None:
    parser.epilog = "Exits with 1 if a backend that runs gives a wrong result."


def run(args: Namespace) -> int:
    best_device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    table = Table("Operator", "Backend", "Device", "Status", box=None, pad_edge=False)
    wrong = False
    for backends, operator, reference, make_inputs in _OPERATORS:
        unavailable = set()
        for name in backends.modules:
            device = torch.device("cpu") if name == "cpu" else best_device
            try:
                error = _worst_error(partial(operator, backend=name), reference, make_inputs(device=device))
            except Exception as reason:  # whatever stops a backend is the diagnosis
                status = f"unavailable: {reason}"
                unavailable.add(name)
            else:
                right = error <= TOLERANCE[torch.float32]
                wrong |= not right
                status = f"{'ok' if right else 'WRONG'}, error {error:.1e}"
                usable = [n for n in backends.candidates(device, torch.float32) if n not in unavailable]
                if usable[:1] == [name]:
                    status += " (default)"
            table.add_row(backends.operator, name, device.type, status)

    console = Console(markup=False, highlight=False)
    console.print(summary(describe(best_device)), "", table, "", sep="\n")
    console.print(
        "Errors are the largest relative ones of an fp32 output and its gradients, against float64."
    )
    console.print("", _modules(), sep="\n")
    return int(wrong)


def _modules() -> Table:
    table = Table("Module", "Under fastcrop run", "Installed copy", box=None, pad_edge=False)
    for name in EXTENSIONS:
        table.add_row(name, "fastcrop", _installed_status(name, "import torch"))
    # An installed mamba_ssm is kept, so what matters is whether it imports once it has our extension.
    status = _installed_status("mamba_ssm", "import fastcrop; fastcrop.dropin.install()")
    used = "fastcrop (the scan only)" if status == "none" else "the installed copy, on fastcrop's scan"
    table.add_row("mamba_ssm", used, status)
    return table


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


def _worst_error(
    operator: Callable[..., Tensor], reference: Callable[..., Tensor], inputs: dict[str, Tensor]
) -> float:
    exact = in_float64(inputs)
    grad_output = torch.randn_like(reference(**exact))
    actual = output_and_gradients(operator, inputs, grad_output)
    expected = output_and_gradients(reference, exact, grad_output)
    errors = torch.tensor([relative_error(actual[name], expected[name]) for name in expected])
    return float(errors.max())  # unlike Python's max, this keeps a NaN
