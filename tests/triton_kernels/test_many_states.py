"""The tuned kernels for 4, 8 and 16 states, compiled and then run in the simulator.

Compiling is most of what these tests cost, so they share five variants, each on its own architecture.
"""

import math
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fastcrop
from fastcrop.reference.selective_scan import selective_scan as reference_scan
from fastcrop.reference.ss2d import ss2d as reference_ss2d
from fastcrop.testing import (
    TOLERANCE,
    exact_results,
    output_and_gradients,
    scan_inputs,
    ss2d_inputs,
    worst_error,
)
from fastcrop.triton_kernels.selective_scan.arguments import Scan
from fastcrop.triton_kernels.selective_scan.portable import Portable
from fastcrop.triton_kernels.selective_scan.shape import Shape, describe
from fastcrop.triton_kernels.tuned.many_states import scan_plan, ss2d_plan
from tests.numerics import assert_all_close

pytestmark = pytest.mark.triton

FP32, BF16, FP16 = torch.float32, torch.bfloat16, torch.float16
CPU = torch.device("cpu")
WHOLE = ["forward", "backward"]
SPLIT = ["summarize", "forward", "summarize", "backward"]


def tuned(run):
    return [name.removeprefix("many_states_") for name in run.kernels if name.startswith("many_states")]


def scan(function=fastcrop.selective_scan, **inputs):
    return function(**inputs, delta_softplus=True)


def scan_and_last_state(**inputs):
    return torch.cat(scan(**inputs, return_last_state=True), dim=2)


def exact_scan(**inputs):
    return scan(reference_scan, **inputs)[0]


def exact_scan_and_last_state(**inputs):
    return torch.cat(scan(reference_scan, **inputs), dim=2)


def check(simulator, function, reference, inputs, dy, kernels_run=WHOLE, **options):
    run = simulator.gradients(function, inputs, dy, **options)
    assert tuned(run) == kernels_run
    dtype = next(iter(inputs.values())).dtype
    assert_all_close(run.result, exact_results(reference, inputs, dy), TOLERANCE[dtype])
    return run


def check_gated_scan(simulator, inputs, *kernels_run, **options):
    """fp32 with 8 states and an odd length, through y and the last state."""
    batch, dim, length = inputs["u"].shape
    dy = torch.randn(batch, dim, length + 8)
    both = scan_and_last_state, exact_scan_and_last_state
    return check(simulator, *both, inputs, dy, *kernels_run, sm=80, **options)


def test_a_vmamba_scan_within_its_count_and_then_a_new_size_without_compiling(simulator):
    def run(batch, dim, length):
        inputs = scan_inputs(batch, dim, length, 16, 4, dtype=BF16)
        projection = torch.randn(batch, 4, 6 + 32, length).to(BF16)
        _, inputs["B"], inputs["C"] = projection.split([6, 16, 16], dim=2)
        return check(simulator, scan, exact_scan, inputs, torch.randn(batch, dim, length).to(BF16))

    first, second = run(1, 4 * 96, 196), run(3, 4 * 17, 8)
    assert first.total() / (4 * 96 * 196 * 16) <= 31
    assert [launch.hash for launch in first.launches] == [launch.hash for launch in second.launches]


def test_ss2d_within_its_count_and_then_a_new_size_without_compiling(simulator):
    def run(*size):
        inputs = ss2d_inputs(*size, 192, 6, 16, dtype=BF16)
        return check(simulator, fastcrop.ss2d, reference_ss2d, inputs, torch.randn_like(inputs["x"]))

    first, second = run(1, 14, 14), run(2, 1, 3)
    assert first.total() / (4 * 14 * 14 * 192 * 16) <= 33
    assert [launch.hash for launch in first.launches] == [launch.hash for launch in second.launches]


def test_scans_of_random_sizes(simulator):
    @settings(max_examples=6)
    @given(st.integers(1, 3), st.integers(1, 3), st.integers(1, 70), st.integers(0, 40))
    def matches(batch, groups, width, half_length):
        inputs = scan_inputs(batch, groups * width, 2 * half_length + 1, 8, groups, gated=True)
        inputs["delta_bias"][::2] += 6  # padding that got a step of its own would show
        check_gated_scan(simulator, inputs)

    matches()


def test_the_layouts_of_a_mamba_block(simulator):
    inputs = scan_inputs(2, 40, 49, 8, gated=True)
    inputs["u"], inputs["z"] = torch.randn(80, 2, 49).transpose(0, 1).chunk(2, dim=1)
    inputs["delta"] = torch.randn(40, 2, 49).transpose(0, 1)
    inputs["B"], inputs["C"] = torch.randn(2, 49, 3 + 16).mT[:, 3:].chunk(2, dim=1)
    check_gated_scan(simulator, inputs)


def test_a_small_batch_is_split_and_still_bears_extreme_decays_and_steps(simulator):
    inputs = scan_inputs(1, 37, 401, 8, gated=True)
    inputs["u"] *= 300
    inputs["delta_bias"][:2] = torch.tensor([-17.0, 100.0])
    inputs["A"] *= torch.tensor([math.exp(8), 1e-4, 1e-2, 1]).repeat(2)
    run = check_gated_scan(simulator, inputs, SPLIT, kernels=None)
    assert run.launches[1].grid[1] > 5  # more summaries than a program loads at once


def test_an_A_of_minus_infinity_forgets_at_once(simulator):
    inputs, dy = scan_inputs(1, 5, 19, 8, gated=True), torch.randn(1, 5, 19 + 8)
    inputs["A"][:, ::2] = -1e12
    expected = exact_results(exact_scan_and_last_state, inputs, dy)
    inputs["A"][:, ::2] = -torch.inf
    run = simulator.gradients(scan_and_last_state, inputs, dy, sm=80)
    assert tuned(run) == WHOLE
    assert_all_close(run.result, expected, TOLERANCE[FP32])


def _across_families(inputs, dy, tuned_forward):
    """The tuned forward pass keeps only the one plane that inference gives it."""
    tensors = Scan(**inputs)
    shape = Shape.of(describe(tensors, True, dy))
    plan = scan_plan.plan_scan(shape, CPU)
    y, last_state = torch.empty_like(dy), torch.empty(*dy.shape[:2], 8)
    checkpoints = torch.empty(shape.plane * (1 if tuned_forward else 4))
    (plan if tuned_forward else Portable(shape)).forward(tensors, y, last_state, checkpoints)
    return {"output": y, **plan.backward(tensors, dy, None, checkpoints)._asdict()}


@pytest.mark.parametrize("tuned_pass", WHOLE)
def test_either_pass_can_be_portable(simulator, tuned_pass):
    inputs, dy = scan_inputs(1, 4, 83, 8, gated=True), torch.randn(1, 4, 83)
    inputs["A"] /= 8
    run = simulator.call(_across_families, inputs, dy, tuned_pass == "forward", sm=80)
    assert tuned(run) == [tuned_pass]
    assert_all_close(run.result, exact_results(exact_scan, inputs, dy), TOLERANCE[FP32])


def test_the_self_checks_trial_of_a_scan_without_options(simulator):
    absent = dict.fromkeys(["softplus", "has_D", "has_bias", "gated", "split"], False)
    variant = scan_plan.Variant(N=4, dtype=FP16, y_dtype=FP32, align=4, registers=255, **absent)
    run = simulator.call(scan_plan._family.trial, variant, CPU, sm=120)
    assert tuned(run) == WHOLE
    assert worst_error(*run.result) <= TOLERANCE[FP16]


def _ragged_ss2d_inputs(*size):
    return ss2d_inputs(*size, 37, 19, 4)


def test_the_self_checks_trial_of_a_split_ss2d(simulator):
    variant = ss2d_plan.Variant(N=4, dtype=FP32, D=37, R=19, split=True, registers=255)
    run = simulator.call(ss2d_plan._family.trial, variant, CPU, sm=86)
    assert tuned(run) == SPLIT
    assert worst_error(*run.result) <= TOLERANCE[FP32]


def test_maps_of_random_sizes(simulator):
    @settings(max_examples=5)
    @given(st.integers(1, 2), st.integers(1, 9), st.integers(1, 9))
    def matches(batch, height, width):
        inputs = _ragged_ss2d_inputs(batch, height, width)
        check(simulator, fastcrop.ss2d, reference_ss2d, inputs, torch.randn_like(inputs["x"]), sm=86)

    matches()


def test_ss2d_with_steep_decays_and_large_inputs_is_as_exact_as_on_the_cpu(simulator):
    inputs = _ragged_ss2d_inputs(2, 5, 7)
    inputs["x"] *= 300
    inputs["A_logs"].fill_(8)
    dy = torch.randn_like(inputs["x"])
    run, expected = (
        simulator.gradients(fastcrop.ss2d, inputs, dy, sm=86),
        exact_results(reference_ss2d, inputs, dy),
    )
    assert tuned(run) == WHOLE
    on_the_cpu = output_and_gradients(partial(fastcrop.ss2d, backend="cpu"), inputs, dy)
    assert worst_error(run.result, expected) <= 2 * worst_error(on_the_cpu, expected)


def _saved_states(inputs):
    y = fastcrop.ss2d(**inputs | {"x": inputs["x"].requires_grad_()})
    return y.grad_fn.saved_tensors[2]


def test_ss2d_keeps_no_more_states_than_it_fills(simulator):
    states = simulator.call(_saved_states, _ragged_ss2d_inputs(1, 5, 7), sm=86).result
    assert states.shape == (4 * 37 * 4 * 3,)  # directions, channels, states and chunks
    assert not states.isnan().any()


def _inference(inputs):
    with torch.no_grad():
        return fastcrop.ss2d(**inputs)


def test_ss2d_in_inference_saves_no_states(simulator):
    inputs = _ragged_ss2d_inputs(1, 5, 7)
    run = simulator.call(_inference, inputs, sm=86)
    (forward,) = (launch for launch in run.launches if launch.name == "many_states_forward")
    assert forward.counts["global_stored"] == 4 * inputs["x"].nbytes
    assert_all_close({"y": run.result}, {"y": reference_ss2d(**inputs)}, TOLERANCE[FP32])
