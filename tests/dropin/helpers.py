import sys
from importlib import invalidate_caches

import torch

from fastcrop.dropin.stand_ins import EXTENSIONS, MODULES

SHARED_NAMES = {*EXTENSIONS, *MODULES, "vmamba", "csm_triton", "csms6s", "fork"}


def forget_projects():
    names = [name for name in sys.modules if name.partition(".")[0] in SHARED_NAMES]
    return {name: sys.modules.pop(name) for name in names}


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    invalidate_caches()


def operators(function, *args):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        function(*args)
    return {event.name for event in profile.events() if event.name.startswith("fastcrop::")}


def results(layer, x):
    """The output and every gradient, with the same dropout each time."""
    leaves = {"x": x.clone().requires_grad_(), **dict(layer.named_parameters())}
    torch.manual_seed(1)
    output = layer(leaves["x"])
    grads = torch.autograd.grad(output, list(leaves.values()), torch.randn(output.shape).to(output))
    return {"output": output, **dict(zip(leaves, grads, strict=True))}
