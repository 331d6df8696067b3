"""The real tuned kernels as a user meets them: in a model, behind the self-check, and in doctor."""

import re
from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import fastcrop
from fastcrop.bench.operators import OPERATORS
from fastcrop.cli import doctor
from fastcrop.testing import TOLERANCE, output_and_gradients, ss2d_inputs, worst_error
from fastcrop.training import create_model
from fastcrop.triton_kernels.choice import self_check
from fastcrop.triton_kernels.tuned.one_state import ss2d_plan as one_state

pytestmark = pytest.mark.triton

CPU = torch.device("cpu")
SHAPE = 1, 3, 5, 96, 6, 1  # the width and rank of the model below, so that the tests share kernels
TUNED = re.compile("one_state|many_states")


def _losses(backend, dtype, **options):
    """Steps large enough that a wrong gradient would show in the next loss."""
    torch.manual_seed(0)
    options |= {"depths": (2,), "num_classes": 4, "drop_path_rate": 0.0, "mlp_ratio": 0.0}
    model = create_model("vmamba_tiny_s1l8", backend=backend, **options).to(dtype)
    images, labels = torch.randn(3, 3, 20, 28).to(dtype), torch.arange(3)
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.1), []
    for _ in range(4):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses, {name: weight.grad for name, weight in model.named_parameters()}


@pytest.mark.parametrize("options", [{}, {"d_state": 16, "ssm_ratio": 2.0, "forward_type": "v0"}], ids=str)
def test_a_tiny_vmamba_trains_as_on_the_reference(simulator, options):
    run = simulator.call(partial(_losses, "triton", torch.float32, **options), sm=80)
    (losses, grads), (expected, expected_grads) = run.result, _losses("reference", torch.float64, **options)
    assert sum(map(bool, map(TUNED.match, run.kernels))) == 4 * 2 * 2  # steps, blocks and passes
    assert expected[-1] < 0.9 * expected[0]
    assert losses == pytest.approx(expected, rel=TOLERANCE[torch.float32])
    assert worst_error(grads, expected_grads) < 10 * TOLERANCE[torch.float32]  # after three steps' drift


def _checking(function, *args):
    """As a new process would, and as if the tensors were on a GPU."""
    family = one_state._family
    with (
        mock.patch.object(one_state, "_family", self_check.Family(family.name, family.trial)),
        mock.patch.object(self_check, "CHECKED_DEVICES", {"cpu"}),
    ):
        return function(*args)


def _compiled_call():
    inputs = ss2d_inputs(*SHAPE)
    state = torch.get_rng_state()
    results = output_and_gradients(
        torch.compile(fastcrop.ss2d, backend="aot_eager", fullgraph=True), inputs, inputs["x"]
    )
    assert torch.equal(state, torch.get_rng_state())
    return worst_error(
        results, output_and_gradients(partial(fastcrop.ss2d, backend="cpu"), inputs, inputs["x"])
    )


def test_the_self_check_runs_inside_a_compiled_function_and_leaves_the_generator_alone(simulator, tmp_path):
    run = simulator.call(_checking, _compiled_call, sm=80, FASTCROP_CACHE=str(tmp_path))
    assert run.result < TOLERANCE[torch.float32]
    assert [name.rpartition("_")[2] for name in run.kernels if TUNED.match(name)] == [
        "forward",
        "backward",
    ] * 2
    assert run.warnings == []


def _with_wrong_decays(ptx):
    return ptx.replace("ex2.approx.ftz.f32", "abs.f32") if ".entry one_state_ss2d_backward" in ptx else ptx


def _error_and_diagnosis():
    call, arguments = OPERATORS["ss2d"], (SHAPE, torch.float32, CPU)
    return worst_error(call.work(*arguments)(), call.exact(*arguments)), doctor._kernels("ss2d", *arguments)


def test_a_miscompiled_kernel_gives_way_to_the_portable_ones(simulator, tmp_path):
    call = partial(simulator.call, _checking, _error_and_diagnosis, sm=80)
    run = call(edit=_with_wrong_decays, FASTCROP_CACHE=str(tmp_path / "wrong"))
    (error, (kernels, why)), (warning,) = run.result, run.warnings
    assert error < TOLERANCE[torch.float32]
    assert kernels == "triton, portable"
    assert "differ from the reference" in why
    assert why in warning
    assert call(FASTCROP_CACHE=str(tmp_path / "right")).result[1] == (
        "triton, tuned",
        "they passed the self-check",
    )
