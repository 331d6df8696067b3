"""The self-check, on a family of one small kernel that can be made wrong. The functions that start with an
underscore run in the simulator's process."""

import multiprocessing
import os
from typing import NamedTuple
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl

from fastcrop.testing import exact_results
from fastcrop.triton_kernels.choice import Family, planned, self_check

pytestmark = pytest.mark.triton

CPU = torch.device("cpu")


class Variant(NamedTuple):
    dtype: torch.dtype = torch.float32
    factor: float = 2.0
    size: int = 32  # Triton compiles only a power of two


WRONG, NOT_A_NUMBER, BROKEN = Variant(factor=2.1), Variant(factor=float("nan")), Variant(size=33)


@triton.jit
def _double(x_ptr, y_ptr, factor, SIZE: tl.constexpr):
    tl.store(y_ptr + tl.arange(0, SIZE), factor * tl.load(x_ptr + tl.arange(0, SIZE)))


def _trial(variant, device):
    x = torch.arange(variant.size, dtype=variant.dtype) @ torch.eye(variant.size) + 1e-3
    y = torch.empty_like(x)
    _double[(1,)](x, y, variant.factor, variant.size)
    expected = exact_results(lambda x: 2 * x, {"x": x}, x)
    return {"output": y, "x": 2 * x}, expected


def _verdicts(*variants, trial=_trial, worthwhile=True):
    """As a new process would find them."""
    family = Family("doubling", trial)
    with mock.patch.object(self_check, "CHECKED_DEVICES", {"cpu"}):
        return [family.runs(variant, CPU, worthwhile) for variant in variants]


@pytest.fixture
def call(simulator, tmp_path):
    def call(function, *args, **options):
        return simulator.call(function, *args, **{"kernels": None, "FASTCROP_CACHE": str(tmp_path)} | options)

    return call


def test_a_right_variant_is_checked_once(call):
    run = call(_verdicts, Variant(), Variant())
    assert (run.result, run.kernels, run.warnings) == ([True, True], ["_double"], [])
    assert call(_verdicts, Variant()) == ([True], [], [])


@pytest.mark.parametrize(
    ("variant", "reason"),
    [(WRONG, "differ from the reference by 5.0e-02"), (NOT_A_NUMBER, "by nan"), (BROKEN, "did not compile")],
)
@pytest.mark.parametrize("kernels", [None, "tuned"])
def test_a_bad_variant_gives_way_with_one_warning(call, variant, reason, kernels):
    for _ in "checked", "remembered":
        run = call(_verdicts, variant, variant, Variant(), kernels=kernels)
        assert run.result == [False, False, True]
        (warning,) = run.warnings
        assert "portable kernels for doubling" in warning
        assert reason in warning
    assert run.launches == []


def _after_a_change_of(what):
    with mock.patch(what, "0.0" if what.endswith("__") else lambda: "other"):
        return _verdicts(Variant())


def test_another_gpu_triton_or_source_is_checked_again(call):
    call(_verdicts, Variant())
    assert call(_verdicts, Variant(), sm=86).launches
    assert call(_after_a_change_of, "triton.__version__").launches
    assert call(_after_a_change_of, "fastcrop.kernel_cache._source_hash").launches


def _not_worthwhile():
    return _verdicts(Variant(), worthwhile=False)


def test_the_gpu_the_size_and_the_environment_decide_first(call):
    assert call(_verdicts, Variant(), sm=75, kernels="tuned") == ([False], [], [])
    assert call(_verdicts, Variant(), kernels="portable") == ([False], [], [])
    assert call(_not_worthwhile) == ([False], [], [])
    assert call(_not_worthwhile, kernels="tuned").result == [True]
    with pytest.raises(ValueError, match="FASTCROP_KERNELS must be portable or tuned, got 'fast'"):
        call(_verdicts, Variant(), kernels="fast")


def _plans_around_a_capture():
    plan = planned(lambda: _verdicts(Variant())[0])
    plans = []
    for capturing in True, False, True:
        with mock.patch.multiple(
            torch.cuda,
            is_initialized=lambda: True,
            is_current_stream_capturing=mock.Mock(return_value=capturing),
        ):
            plans.append(plan())
    return plans


def test_a_graph_capture_only_puts_the_check_off(call):
    run = call(_plans_around_a_capture)
    assert (run.result, len(run.launches), run.warnings) == ([False, True, True], 1, [])


def _within_the_callers_modes():
    with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16), torch.device("meta"):
        return _verdicts(Variant())


def test_the_callers_modes_do_not_reach_the_check(call):
    assert call(_within_the_callers_modes).result == [True]


def _with_a_trial_that_raises(error):
    return _verdicts(Variant(), trial=mock.Mock(side_effect=error))


def test_a_passing_trouble_is_not_remembered(call):
    with pytest.raises(torch.OutOfMemoryError):
        call(_with_a_trial_that_raises, torch.OutOfMemoryError())
    run = call(_with_a_trial_that_raises, OSError("disk full"))
    assert run.result == [False]
    assert "disk full" in run.warnings[0]
    assert call(_verdicts, Variant()).result == [True]


def test_a_damaged_or_unwritable_cache_only_costs_a_check(call, tmp_path):
    call(_verdicts, Variant())
    (verdict,) = tmp_path.rglob("*.json")
    for text in "", "[]", '{"value": 1}':
        verdict.write_text(text)
        assert call(_verdicts, Variant(), WRONG).result == [True, False]
    run = call(_verdicts, Variant(), FASTCROP_CACHE=str(verdict))
    assert (run.result, run.warnings) == ([True], [])


def _in_several_processes():
    context = multiprocessing.get_context("fork")
    start = context.Barrier(4)

    def check():
        start.wait()
        os._exit(_verdicts(Variant(), WRONG) != [True, False])

    processes = [context.Process(target=check) for _ in range(4)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    return [process.exitcode for process in processes]


def test_several_processes_agree(call, tmp_path):
    assert call(_in_several_processes).result == [0] * 4
    assert [file.suffix for file in tmp_path.rglob("*.*")] == [".json"] * 2
    run = call(_verdicts, Variant(), WRONG)
    assert (run.result, run.launches) == ([True, False], [])
