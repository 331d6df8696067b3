import pytest
import torch

from fastcrop.bench.harness.case import Settings
from fastcrop.bench.suites import mamba
from fastcrop.nn import Mamba
from tests.numerics import relative_error

SETTINGS = Settings(torch.device("cpu"), torch.float32, quick=True)


def test_a_peer_gets_our_weights_and_input(monkeypatch):
    monkeypatch.setattr(mamba, "_is_installed", lambda peer: peer == "mambapy")
    monkeypatch.setattr(mamba, "_mambapy", lambda width: Mamba(width, use_fast_path=False))
    case = mamba.case((2, 9, 8), SETTINGS)
    assert relative_error(case.peers["mambapy"].work(), case.ours.work()) < 1e-5


@pytest.mark.parametrize("peer", ["mambapy", "transformers"])
def test_the_peers_do_the_same_work(peer):
    pytest.importorskip(peer, reason=f"needs {peer} on PYTHONPATH")
    case = mamba.case((2, 9, 8), SETTINGS)
    assert relative_error(case.peers[peer].work(), case.ours.work()) < 1e-5
