"""The calls that a script makes of fastcrop's operators, as workloads.

As a program, `python -m fastcrop.bench.tuning.recording FILE SCRIPT ...` runs the script and appends each
new kind of call to FILE. Only shapes, strides, dtypes and options are kept, and no values.
"""

import json
import runpy
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from fastcrop.bench.operators import OPERATORS, Results, Work
from fastcrop.bench.tuning.workloads import Workload


class _Recorder(TorchDispatchMode):
    def __init__(self, file: Path) -> None:
        super().__init__()
        self.file = file
        self.seen: set[str] = set()

    def __torch_dispatch__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        namespace, _, name = function.name().partition("::")
        if namespace == "fastcrop" and name in OPERATORS:
            line = json.dumps({"operator": name, "arguments": [_describe(arg) for arg in args]})
            if line not in self.seen:
                self.seen.add(line)
                with self.file.open("a") as lines:  # at once, since the script may be killed
                    print(line, file=lines)
        return function(*args, **kwargs or {})


def _describe(argument: Any) -> Any:
    if isinstance(argument, torch.dtype):
        return {"dtype": str(argument).removeprefix("torch.")}
    if not isinstance(argument, Tensor):
        return argument
    layout = {"shape": argument.shape, "strides": argument.stride(), "offset": argument.storage_offset()}
    return _describe(argument.dtype) | layout | {"requires_grad": argument.requires_grad}


def read(file: Path) -> Iterator[Workload]:
    for line in file.read_text().splitlines():
        call = json.loads(line)
        lead = call["arguments"][0]
        label = "x".join(map(str, lead["shape"])) + ("" if lead["requires_grad"] else ", forward")
        yield Workload(call["operator"], label, getattr(torch, lead["dtype"]), partial(_prepare, **call))


def _prepare(device: torch.device, operator: str, arguments: list[Any]) -> Work:
    function = getattr(torch.ops.fastcrop, operator).default
    generator, training = torch.Generator().manual_seed(0), arguments[0]["requires_grad"]
    values = {
        parameter.name: _imitate(argument, parameter.name, generator, device)
        for parameter, argument in zip(function._schema.arguments, arguments, strict=False)
    }
    if "backend" in values:  # the sweep chooses it
        values["backend"] = None
    leaves = {name: value for name, value in values.items() if getattr(value, "requires_grad", False)}

    def work() -> Results:
        with torch.set_grad_enabled(training):
            outputs = function(*values.values())
        output = outputs if isinstance(outputs, Tensor) else outputs[0]
        if not training:
            return {"output": output}
        grads = torch.autograd.grad(output, list(leaves.values()), output.detach())
        return {"output": output.detach(), **dict(zip(leaves, grads, strict=True))}

    return work


def _imitate(argument: Any, name: str, generator: torch.Generator, device: torch.device) -> Any:
    """A tensor of the recorded layout, with values that keep every operator's results finite."""
    if not isinstance(argument, dict):
        return argument
    dtype = getattr(torch, argument["dtype"])
    if "shape" not in argument:
        return dtype
    shape, strides, offset = argument["shape"], argument["strides"], argument["offset"] % 16
    extent = offset + 1 + sum(max(size - 1, 0) * stride for size, stride in zip(shape, strides, strict=True))
    values = torch.rand(extent, generator=generator)
    if name == "A":
        values = -values
    elif name.endswith("weight"):
        values = (values - 0.5) / shape[-1] ** 0.5
    tensor = values.to(device, dtype).as_strided(shape, strides, offset)
    return tensor.detach().requires_grad_(argument["requires_grad"])


if __name__ == "__main__":
    _, file, *sys.argv = sys.argv
    sys.path[0] = str(Path(sys.argv[0]).resolve().parent)
    with _Recorder(Path(file)):
        runpy.run_path(sys.argv[0], run_name="__main__")
