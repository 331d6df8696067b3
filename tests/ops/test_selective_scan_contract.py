"""`fastcrop.selective_scan` as a PyTorch operator."""

from functools import partial

import pytest
import torch

import fastcrop
from fastcrop.ops.selective_scan.arguments import Scan
from fastcrop.testing import scan_inputs
from tests.numerics import assert_all_close, in_float64, output_and_gradients

scan = partial(fastcrop.selective_scan, delta_softplus=True)


@pytest.mark.parametrize("optional", [True, False])
def test_opcheck(optional, backend, device):
    inputs = scan_inputs(1, 1, 3, 1, gated=True, device=device)
    tensors = Scan(**inputs if optional else inputs | dict.fromkeys(["D", "z", "delta_bias"]))
    y, last_state, checkpoints = torch.ops.fastcrop.selective_scan(*tensors, True, False, backend)
    backward = list(tensors), y, last_state if optional else None, checkpoints, True, backend
    results = [torch.library.opcheck(torch.ops.fastcrop.selective_scan_backward.default, backward)]
    forward = *(t if t is None else t.requires_grad_() for t in tensors), True, False, backend
    results += [torch.library.opcheck(torch.ops.fastcrop.selective_scan.default, forward)]
    assert {outcome for result in results for outcome in result.values()} == {"SUCCESS"}


def test_gradcheck_in_float64_through_both_outputs():
    inputs = Scan(**in_float64(scan_inputs(1, 2, 3, 2, gated=True)))
    assert torch.autograd.gradcheck(
        partial(scan, return_last_state=True), [t.requires_grad_() for t in inputs]
    )


def test_gradients_repeat_bit_for_bit(backend, device):
    small = backend == "triton" and device == "cpu"
    inputs = scan_inputs(*((1, 40, 9, 1) if small else (3, 100, 300, 3, 2)), gated=True, device=device)
    step = partial(
        output_and_gradients, partial(scan, backend=backend), inputs, torch.randn_like(inputs["u"])
    )
    first = step()
    for _ in range(100 if device == "cuda" else 2):
        assert_all_close(step(), first, tolerance=0)


def test_autocast_casts_nothing(backend, device):
    inputs = scan_inputs(1, 2, 5, 2, device=device)
    with torch.autocast(device, torch.bfloat16):
        y = scan(**inputs, backend=backend)
    assert torch.equal(y, scan(**inputs, backend=backend))


def test_compiles_whole_and_once_for_any_length(backend, device):
    torch.compiler.reset()
    operator = partial(scan, backend=backend)
    compiled = torch.compile(operator, fullgraph=True, dynamic=True, backend="aot_eager")
    for stance, length in [("default", 70), ("fail_on_recompile", 131)]:
        inputs = scan_inputs(1, 4, length, 1, 2, gated=True, device=device)
        grad_output = torch.randn_like(inputs["u"])
        with torch.compiler.set_stance(stance):
            actual = output_and_gradients(compiled, inputs, grad_output)
        assert_all_close(actual, output_and_gradients(operator, inputs, grad_output), tolerance=0)


@pytest.mark.parametrize("shape", [(0, 4, 5), (2, 4, 0)], ids=str)
def test_nothing_to_scan(shape):
    inputs = scan_inputs(*shape, 3)
    results = output_and_gradients(scan, inputs, inputs["u"])
    assert results.pop("output").shape == shape
    assert_all_close(
        results, {name: torch.zeros_like(tensor) for name, tensor in inputs.items()}, tolerance=0
    )
    assert torch.equal(scan(**inputs, return_last_state=True)[1], torch.zeros(*shape[:2], 3))


@pytest.mark.parametrize(
    ("name", "spoil", "error"),
    [
        ("u", lambda t: t[0], ValueError),
        ("u", lambda t: t.int(), TypeError),
        ("delta", lambda t: t[..., 1:], ValueError),
        ("delta", lambda t: t.to("meta"), ValueError),
        ("A", lambda t: t[1:], ValueError),
        ("A", lambda t: t.repeat(1, 129), ValueError),
        ("A", lambda t: None, TypeError),
        ("B", lambda t: t.repeat(1, 3, 1, 1), ValueError),
        ("B", lambda t: t[0, 0], ValueError),
        ("B", lambda t: t[:, 0].mT, ValueError),
        ("C", lambda t: t[None], ValueError),
        ("C", lambda t: 1.0, TypeError),
        ("D", lambda t: t[1:], ValueError),
        ("z", lambda t: t[1:], ValueError),
        ("delta_bias", lambda t: t[None], ValueError),
    ],
)
def test_a_bad_argument_is_named(name, spoil, error):
    inputs = scan_inputs(2, 4, 5, 2, gated=True)
    with pytest.raises(error, match=f"^{name} must"):
        scan(**{**inputs, name: spoil(inputs[name])})


def test_the_registered_operators_check_their_arguments_too():
    tensors = Scan(**scan_inputs(2, 4, 5, 2, gated=True))
    with pytest.raises(ValueError, match=r"^C must"):
        torch.ops.fastcrop.selective_scan(*tensors._replace(C=tensors.C[:, 0]), True, False, None)
    y, _, checkpoints = torch.ops.fastcrop.selective_scan(*tensors, True, False, None)
    with pytest.raises(ValueError, match=r"^checkpoints must"):
        torch.ops.fastcrop.selective_scan_backward(list(tensors), y, None, checkpoints[1:], True, None)
