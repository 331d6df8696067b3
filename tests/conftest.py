import os
from pathlib import Path

import hypothesis
import pytest
import torch

from tests.cuda_emulation import emulate
from tests.interpreter import skip_idle_work
from tests.simulator.client import Simulator

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported
os.environ.pop("FASTCROP_BACKEND", None)
os.environ.pop("FASTCROP_KERNELS", None)
if "PYTEST_XDIST_WORKER" in os.environ:  # the workers already fill the cores
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a GPU")
    if item.get_closest_marker("triton") and not HAS_GPU:
        skip_idle_work()
    torch.manual_seed(0)


@pytest.fixture(params=["reference", "cpu", "cuda", pytest.param("triton", marks=pytest.mark.triton)])
def backend(request):
    return request.param


@pytest.fixture
def device(backend):
    """Where `backend` runs: Triton and CUDA on the GPU if there is one, and otherwise on the CPU."""
    return "cuda" if backend in ("triton", "cuda") and HAS_GPU else "cpu"


@pytest.fixture(autouse=True)
def _emulated_cuda(request, monkeypatch):
    """Without a GPU, a test whose `backend` is "cuda" runs the kernels' sources on the CPU."""
    if not HAS_GPU and "backend" in request.fixturenames and request.getfixturevalue("backend") == "cuda":
        emulate(monkeypatch)


@pytest.fixture(scope="session", autouse=True)
def _own_photo_cache(tmp_path_factory):
    os.environ["FASTCROP_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def simulator(_own_photo_cache):
    """Runs compiled kernels on the CPU; see tests/simulator/. Mark its tests `triton`."""
    simulator = Simulator()
    yield simulator
    simulator.close()


@pytest.fixture
def nan_filled_allocations():
    """Exposes outputs and scratch memory that a kernel reads or returns without writing."""
    torch.use_deterministic_algorithms(True, warn_only=True)  # also makes torch.empty fill with NaN
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture(scope="session")
def real_data():
    """Real photographs and labels, which their terms keep out of the repository."""
    folder = os.environ.get("FASTCROP_TEST_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("needs real photographs: set FASTCROP_TEST_DATA to a folder that holds GAIC/")
    return Path(folder)
