"""The harness's judgement. No test here depends on how long anything takes."""

import pytest
import torch

from fastcrop.bench import load_suite
from fastcrop.bench.harness import report
from fastcrop.bench.harness.case import Case, Contender, Measurement, Settings, differentiated, run_case
from fastcrop.bench.harness.machine import Limits
from fastcrop.bench.harness.timing import peak_bytes
from fastcrop.bench.peers import vmamba as vmamba_peer
from fastcrop.ops.ss2d import backends
from fastcrop.testing import relative_error

SETTINGS = Settings(torch.device("cpu"), torch.float32, quick=True)
LIMITS = Limits(bytes_per_second=10, flops_per_second=100)


def fail():
    raise RuntimeError("no kernel\nand a long story")


def toy_case(ours, **peers):
    contenders = {name: Contender(work) for name, work in peers.items()}
    return Case("toy", False, backends, Contender(ours), contenders, moved_bytes=20, flops=300)


def test_only_a_peer_that_does_the_same_work_gets_a_ratio():
    case = toy_case(
        lambda: torch.ones(4), broken=fail, other=lambda: torch.zeros(4), same=lambda: torch.ones(4)
    )
    result = run_case(case, SETTINGS, LIMITS)
    assert (list(result.peers), result.backend, result.floor_seconds) == (["same"], "cpu", 3)
    assert result.notes == [
        "broken did not run: RuntimeError: no kernel",
        "other differs from fastcrop by 1.0e+00",
    ]


def test_our_own_failure_is_reported():
    result = run_case(toy_case(fail), SETTINGS, LIMITS)
    assert (result.ours, result.notes) == (None, ["fastcrop failed: RuntimeError: no kernel"])


def test_replay_is_compared_only_with_replay():
    ours = Measurement(seconds=4, replay_seconds=1, peak_bytes=0)
    assert report.speed_up(ours, Measurement(8, 6, 0)) == 6
    assert report.speed_up(ours, Measurement(8, None, 0)) == 2


def test_peak_memory_counts_what_is_held_at_once():
    def work():
        torch.empty(3000, dtype=torch.uint8)
        return torch.empty(2000, dtype=torch.uint8), torch.empty(2000, dtype=torch.uint8)

    assert peak_bytes(work, SETTINGS.device) == 4000


def test_backward_work_takes_the_gradients():
    x, seen = torch.ones(3, requires_grad=True), []
    x.register_hook(seen.append)
    differentiated(lambda x: 2 * x, {"x": x}, [x], SETTINGS)()
    assert len(seen) == 1


@pytest.mark.skipif(
    not vmamba_peer.is_installed(), reason="needs VMamba's classification/models on PYTHONPATH"
)
@pytest.mark.parametrize("suite", ["ss2d", "backbone"])
def test_vmamba_does_the_same_work(suite):
    case = next(load_suite(suite).cases(SETTINGS))
    assert relative_error(case.peers["VMamba PyTorch"].work(), case.ours.work()) < 1e-4
