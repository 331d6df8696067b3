"""An extension that is installed, perhaps a fork's, is replaced only if it computes what ours does."""

from importlib import import_module

import pytest
import torch

from fastcrop.dropin import install
from fastcrop.dropin.stand_ins import EXTENSIONS
from fastcrop.testing import scan_inputs
from tests.dropin.helpers import write

# Counts its calls, and scales the first result of one function.
COPY = """
from functools import partial
from fastcrop.dropin.stand_ins import EXTENSIONS

calls, extra = [], "the fork's"

def call(name, *args):
    {guard}
    calls.append(name)
    results = EXTENSIONS[__name__][name](*args)
    if name.endswith({edited!r}):
        (results[0] if isinstance(results, list) else results).mul_(1.01)
    return results

globals().update({{name: partial(call, name) for name in EXTENSIONS[__name__]}})
"""
u, delta, B, C, A, D, bias = scan_inputs(1, 2, 5, 1).values()
ARGUMENTS = {
    "selective_scan_cuda": (u, delta, A, B, C, D, None, bias, True),
    "selective_scan_cuda_core": (u, delta, A, B, C, D, bias, True, 1),
    "selective_scan_cuda_oflex": (u, delta, A, B, C, D, bias, True, 1, True),
    "selective_scan_cuda_oflex_rh": (u, delta, A, B, None, bias, True, 1, True),
    "causal_conv1d_cuda": (u, torch.ones(2, 3), None, True),
}


def is_called(module):
    """Whether the installed code gets the calls that follow the first."""
    forward = getattr(module, next(iter(EXTENSIONS[module.__name__])))
    forward(*ARGUMENTS[module.__name__])
    module.calls.clear()
    forward(*ARGUMENTS[module.__name__])
    return bool(module.calls)


@pytest.mark.parametrize("name", EXTENSIONS)
@pytest.mark.parametrize("edited", ["nothing", "fwd", "bwd"])
def test_only_the_same_arithmetic_is_replaced(installed, name, edited, caplog):
    write(installed, {f"{name}.py": COPY.format(guard="", edited=edited)})
    module = import_module(name)
    assert (module.calls, module.extra) == ([], "the fork's")
    assert is_called(module) == (edited != "nothing")
    (message,) = caplog.messages
    assert message.startswith(
        f"fastcrop {'replaced' if edited == 'nothing' else 'kept'} the installed {name},"
    )


@pytest.mark.parametrize(
    ("name", "guard", "words"),
    [
        ("selective_scan_cuda", "raise RuntimeError('Expected u.is_cuda() to be true')", "cannot run here"),
        ("selective_scan_cuda", "if args[0].shape[1] > 2: raise RuntimeError(__name__)", "kept"),
        ("causal_conv1d_cuda", "if len(args) not in (7, 10): raise TypeError", "gave the same results"),
    ],
)
def test_a_copy_that_refuses_calls(installed, name, guard, words, caplog):
    write(installed, {f"{name}.py": COPY.format(guard=guard, edited="nothing")})
    assert is_called(import_module(name)) == (words == "kept")
    assert words in caplog.text


def test_a_copy_that_was_imported_earlier(project):
    write(project, {"selective_scan_cuda.py": COPY.format(guard="", edited="nothing")})
    earlier = import_module("selective_scan_cuda")
    install()
    assert not is_called(earlier)
